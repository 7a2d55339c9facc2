"""The oldest Triton that is allowed refuses some code that the tested one takes."""

import os
import sys

import pytest

from tests.install.environments import run
from tests.install.requirements import declared, oldest
from tests.support.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_it_compiles_every_kernel(tmp_path):
    version = oldest(declared()["triton"])
    install = ["install", "--no-deps", "--target", tmp_path, f"triton=={version}"]
    run(sys.executable, "-m", "pip", *install, cwd=ROOT)
    within = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    found = run(sys.executable, "-c", "import triton; print(triton.__version__)", **within)
    assert found.startswith(f"{version}.")
    compile_tests = sorted(ROOT.glob("tests/gpu_worker/kernels/gpu/test_*compile.py"))
    assert compile_tests
    run(sys.executable, "-m", "pytest", "-q", *compile_tests, **within)
