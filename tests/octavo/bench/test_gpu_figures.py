"""The script that takes the GPU figures: its verdicts, and the whole of it at toy scale."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

SCRIPT = ROOT / "benchmarks" / "gpu_figures.py"
# Stands in for vLLM, and so shows only that the script's own side of the call holds together.
STAND_IN = """
from types import SimpleNamespace as SamplingParams
__version__ = "stand-in"

class LLM:
    def __init__(self, model, *, broken=False, **settings):
        assert not broken

    def generate(self, prompts, params, use_tqdm):
        choices = [SamplingParams(token_ids=[0] * each.max_tokens) for each in params]
        return [SamplingParams(outputs=[choice]) for choice in choices]
"""


def test_ratios_are_against_the_peers_best_and_missing_figures_get_no_verdict():
    tabulate = runpy.run_path(str(SCRIPT))["tabulate"]
    seconds = {
        ("Octavo", "W1"): [1.28],
        ("vLLM", "W1"): [2.56, 1.536],
        ("Octavo", "W2"): [10.4],
        ("vLLM", "W2"): [10.4],
        ("LLM", "W2"): [10.0],
        ("Octavo", "W3"): [4.0],
    }
    table = tabulate({("llama8b", *key): value for key, value in seconds.items()}, "llama8b", False)
    rows = {title: rest for title, *rest in zip(*(c.cells for c in table.columns), strict=True)}
    raw = "5.00 ms a token against 6.00 ms a token"
    assert rows["W1, times vLLM's speed"] == [raw, "1.2", "at least 1.1", "met"]
    assert rows["W2, times vLLM's speed"][1:] == ["1", "at least 1.05", "MISSED"]
    raw = "4,096 out/s against -"
    assert rows["W3, times vLLM's speed"] == [raw, "unmeasured", "at least 1.05", ""]
    assert rows["W2, time served over time in LLM"][1:] == ["1.04", "at most 1.03", "MISSED"]


@pytest.mark.slow
def test_a_toy_run_takes_every_figure_and_outlives_a_job_that_fails(tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    flags = ["--toy", "--shapes", "qwen0.6b", "--output-json", tmp_path / "out.json"]
    flags += ["--vllm-settings", "{}", "--vllm-settings", '{"broken": true}']
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    run = subprocess.run([sys.executable, SCRIPT, *flags], env=env, capture_output=True, text=True)
    fates = [job["fate"] for job in json.loads((tmp_path / "out.json").read_text())["jobs"]]
    assert [fate[:6] for fate in fates] == ["done"] * 5 + ["FAILED"]
    assert run.returncode == 1
    [unmeasured] = [line for line in run.stdout.splitlines() if "unmeasured" in line]
    assert "Kernels compiled" in unmeasured  # a CPU compiles none
