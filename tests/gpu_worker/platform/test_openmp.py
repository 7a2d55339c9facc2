import os
import subprocess
import sys

import pytest

from gpu_worker.platform.openmp import shorten_spinning
from octavo import LLM
from octavo_core.errors import StartupError
from tests.support.programs import ROOT

# Prints the setting at the moment when something first asks for torch.
SPY = """
import os, sys
class Spy:
    def find_spec(self, name, *_):
        if name.startswith("torch."):
            print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Spy())
"""
STARTS = {
    "LLM": "from octavo import LLM; LLM('unused')",
    "worker": "import runpy; sys.argv[1:] = ['worker', 'unused']; "
    "runpy.run_module('octavo', run_name='__main__')",
}


@pytest.mark.parametrize("start", STARTS)
def test_the_spin_is_set_before_torch_is_imported(start):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", SPY + STARTS[start]]
    assert subprocess.check_output(command, env=env, cwd=ROOT, text=True) == "10000\n"


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "PASSIVE"}, {"GOMP_SPINCOUNT": "5"}])
def test_a_users_own_setting_stands(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    shorten_spinning()
    assert os.environ == own


@pytest.mark.parametrize("own", [None, "5"])
def test_llm_leaves_the_environment_as_it_was(monkeypatch, tmp_path, own):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("GOMP_SPINCOUNT", own)
    with pytest.raises(StartupError, match=r"config\.json"):
        LLM(str(tmp_path))
    assert os.environ.get("GOMP_SPINCOUNT") == own
