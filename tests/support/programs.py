"""Programs that tests run, from PATH or from the folder that `make tools` fills."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def find_program(name):
    """The program's path. A missing one fails the test: a skip would hide the gap."""
    found = shutil.which(name, path=os.environ["PATH"] + os.pathsep + str(ROOT / ".tools/bin"))
    if found is None:
        advice = "run `make tools`, or `scripts/fetch_tools.sh --slow` for a slow test"
        pytest.fail(f"{name} is not installed; {advice}.", pytrace=False)
    return found
