"""The script that takes the GPU figures: its verdicts, and all of it at toy scale."""

import json
import math
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import Backends
from octavo.bench.presets import QUANTIZED_SHAPES, SHAPES, write_shape
from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver, load, random_prompts
from tests.support.programs import ROOT
from tests.support.services import wait_for

SCRIPT = ROOT / "benchmarks" / "gpu_figures.py"
BEST, DEFAULT = 'vLLM {"attention_backend": "TRITON_ATTN"}', "vLLM {}"
RIGHT = {("transformers", "greedy shortfall"): [0.03], ("transformers", "sampling bias"): [1.1]}
SECONDS = RIGHT | {
    ("Octavo", "W1"): [1.28],
    (BEST, "W1"): [1.536],
    (DEFAULT, "W1"): [2.56],
    ("Octavo", "W2"): [10.4],
    (BEST, "W2"): [12.0],
    (DEFAULT, "W2"): [10.4],
    ("LLM", "W2"): [10.0],
    ("Octavo", "W3"): [4.0],
}
# A fake of vLLM, which shows only that the script's own side of the call holds together.
FAKE_VLLM = """
import os, pathlib, time
from types import SimpleNamespace as SamplingParams
__version__ = "fake"

class LLM:
    def __init__(self, model, *, broken=False, **settings):
        assert not broken
        assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
        assert os.environ["PYTHONPATH"] == str(pathlib.Path(__file__).parent)

    def generate(self, prompts, params, use_tqdm):
        if os.environ.get("FAKE_HANGS") and len(prompts) > 1:
            print("hanging")
            time.sleep(600)
        choices = [SamplingParams(token_ids=[0] * each.max_tokens) for each in params]
        return [SamplingParams(outputs=[choice]) for choice in choices]
"""


@pytest.fixture
def script(monkeypatch):
    """Gives the globals of a file in benchmarks/."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return lambda name: SimpleNamespace(**runpy.run_path(str(SCRIPT.with_name(f"{name}.py"))))


@pytest.fixture
def tabulate(script):
    def tabulate(seconds, shape="llama8b"):
        report = script("gpu_report")
        figures = {(shape, *key): value for key, value in seconds.items()}
        table = report.Report(figures, shape, report.VLLM_SETTINGS).table()
        columns = (column.cells for column in table.columns)
        return {title: rest for title, *rest in zip(*columns, strict=True)}, table.caption

    return tabulate


def without(seconds, engine):
    return {key: value for key, value in seconds.items() if key[0] != engine}


def test_ratios_are_against_the_peers_best_and_missing_figures_get_no_verdict(tabulate):
    rows, caption = tabulate(SECONDS)
    raw = "5.00 ms a token against 6.00 ms a token"
    assert rows["W1, times vLLM's speed"] == [raw, "1.2", "at least 1.1", "met"]
    assert rows["W2, times vLLM's speed"][1:] == ["1", "at least 1.05", "MISSED"]
    raw = "4,096 out/s against -"
    assert rows["W3, times vLLM's speed"] == [raw, "unmeasured", "at least 1.05", ""]
    assert rows["W2, time served over time in LLM"][1:] == ["1.04", "at most 1.03", "MISSED"]
    assert caption is None


@pytest.mark.parametrize("missing", [BEST, DEFAULT])
def test_there_is_no_ratio_until_every_setting_has_run_the_workload(tabulate, missing):
    """Each setting alone would flatter Octavo: the default on W1, and the other on W2."""
    rows, _ = tabulate(without(SECONDS, missing))
    for name, target in [("W1", "at least 1.1"), ("W2", "at least 1.05")]:
        raw, *rest = rows[f"{name}, times vLLM's speed"]
        assert raw.endswith("(1 of 2 settings)")
        assert rest == ["unmeasured", target, ""]


@pytest.mark.parametrize(
    ("seconds", "reason"),
    [
        (without(SECONDS, BEST), f"{BEST} has not run"),
        (without(SECONDS, "transformers"), "output has not been checked"),
        (SECONDS | {("transformers", "greedy shortfall"): [3.0]}, "output is wrong"),
        (SECONDS | {("transformers", "sampling bias"): [math.nan]}, "output is wrong"),
    ],
)
def test_speed_gets_no_verdict_without_right_output_and_the_peers_best(tabulate, seconds, reason):
    rows, caption = tabulate(seconds)
    verdicts = {verdict for *_, verdict in rows.values()}
    assert reason in caption
    assert not verdicts & {"met", "MISSED"}
    assert ("WRONG" in verdicts) == ("wrong" in reason)


def test_the_peers_best_setting_runs_first_and_all_that_verdicts_need_before_the_rest(script):
    figures = script("gpu_figures")
    jobs = figures.list_jobs(["llama8b"], {}, figures.VLLM_SETTINGS)
    assert [job.label for job in jobs[:4]] == [BEST, "Octavo", "transformers", DEFAULT]


H100 = {"bandwidth": 3e12, "rate": 8e14, "rate_in_fp8": 1.6e15}


def test_a_quantised_shape_gets_its_share_of_the_limit_with_no_peer(script, tabulate):
    """At 4 bits a token reads 3.6 GB of layers, 1.05 GB of head and 21 MB of cache: 1.56 ms."""
    card = {("card", name): [value] for name, value in H100.items()}
    rows, caption = tabulate(RIGHT | card | {("Octavo", "W1"): [0.8]}, "llama8b-int4")
    assert rows["W1, share of the limit"][:2] == [
        "3.12 ms a token against 1.56 ms a token",
        "0.498",
    ]
    assert rows["W2, share of the limit"][1] == rows["W1, times vLLM's speed"][1] == "unmeasured"
    assert caption is None
    jobs = (figures := script("gpu_figures")).list_jobs(["llama8b-fp8"], {}, figures.VLLM_SETTINGS)
    assert [job.label for job in jobs] == ["card", "Octavo", "transformers", BEST, DEFAULT]


def test_only_fp8_has_a_higher_limit_on_prompts(script):
    limits, lengths = script("gpu_limits"), [(4096, 1)]
    fp8, int4, floats = (
        limits.least_seconds(shape, lengths, limits.Card(**H100))
        for shape in (*QUANTIZED_SHAPES.values(), SHAPES["llama8b"])
    )
    assert int4 == floats
    assert floats - fp8 == pytest.approx(4096 * 2 * 6.98e9 / 1.6e15, rel=0.01)


@pytest.mark.parametrize("shape", QUANTIZED_SHAPES)
def test_the_output_check_has_the_workers_quantised_weights(script, tmp_path, shape):
    check, prompts = script("gpu_output_check"), random_prompts([20] * 4, 512)
    folder = write_shape(QUANTIZED_SHAPES[shape] | script("gpu_figures").TOY_SHAPE, tmp_path)
    greedy = Driver(load(folder, load_format="dummy")).tokens(prompts, Sampling(max_tokens=8))
    model = check.dummy_reference(str(folder), torch.device("cpu"), torch.float32)
    assert check.greedy_shortfall(model, map(check.Answer, prompts, greedy, [0] * 4)) < 0.25


def test_a_job_that_hangs_is_ended_and_keeps_its_log_and_figures(script, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(FAKE_VLLM)
    monkeypatch.setenv("FAKE_HANGS", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    figures, log = script("gpu_figures"), tmp_path / "job.log"
    job = figures.describe(figures.Job("vLLM", "llama8b", "start", {}), tmp_path, tmp_path, True)

    def expire_once_it_hangs(process, given, timeout):
        process.stdin.write(given)
        process.stdin.close()
        wait_for(lambda: "hanging" in log.read_text() or process.poll() is not None)
        raise subprocess.TimeoutExpired(process.args, timeout)

    monkeypatch.setattr(subprocess.Popen, "communicate", expire_once_it_hangs)
    fate = figures.vllm_python(sys.executable, str(tmp_path)).run_job(job, log, 1)
    assert (fate, log.read_text()) == ("ran out of time", "hanging\n")
    lines = (tmp_path / "figures.jsonl").read_text().splitlines()
    assert [json.loads(line)[2] for line in lines] == ["start", "W1"]


@pytest.mark.parametrize(
    ("fault", "failing"),
    [(None, set()), ("attention", {"greedy shortfall"}), ("temperature", {"sampling bias"})],
)
def test_the_output_check_passes_the_worker_and_fails_a_planted_fault(
    script, tmp_path, monkeypatch, fault, failing
):
    check, bounds = script("gpu_output_check"), script("gpu_report").OUTPUT_CHECKS
    shape = SHAPES["qwen0.6b"] | script("gpu_figures").TOY_SHAPE
    folder, prompts = write_shape(shape, tmp_path), random_prompts([20] * 8, 512)
    in_pytorch = Backends((TorchOps(),))  # where a fault can be planted after the start
    monkeypatch.setattr("gpu_worker.startup.parts.find_backends", lambda *_: in_pytorch)
    driver = Driver(runner := load(folder, load_format="dummy"))
    temperature = 1.2 if fault == "temperature" else 0.6
    settings = [Sampling(max_tokens=60, temperature=temperature, seed=i) for i in range(8)]
    sampled = map(check.Answer, prompts, driver.tokens(prompts, settings), [0.6] * 8)
    if fault == "attention":
        monkeypatch.setattr(TorchOps, "attention", lambda _, queries, *rest: 0 * queries)
    greedy = Driver(runner).tokens(prompts, Sampling(max_tokens=8))

    model = check.dummy_reference(str(folder), torch.device("cpu"), torch.float32)
    figures = {
        "greedy shortfall": check.greedy_shortfall(
            model, map(check.Answer, prompts, greedy, [0] * 8)
        ),
        "sampling bias": check.sampling_bias(model, sampled),
    }
    assert {name for name, value in figures.items() if not bounds[name][1].holds(value)} == failing


@pytest.mark.slow
def test_a_toy_run_takes_every_figure_and_outlives_a_job_that_fails(tmp_path):
    (tmp_path / "vllm.py").write_text(FAKE_VLLM)
    results = tmp_path / "results"
    flags = ["--toy", "--shapes", "qwen0.6b", "--results", results, "--vllm-path", tmp_path]
    flags += ["--vllm-settings", '{"broken": true}']
    env = os.environ | {"TMPDIR": str(tmp_path)}
    run = subprocess.run([sys.executable, SCRIPT, *flags], env=env, capture_output=True, text=True)
    record = json.loads((results / "results.json").read_text())
    compiles, timed = ["done", "done", "FAILED"], ["done"] * 4 + ["FAILED"] + ["done"] * 2
    assert [job["fate"][:6] for job in record["jobs"]] == compiles + timed
    assert run.returncode == 1
    assert "assert not broken" in (results / "7-vLLM-qwen0.6b.log").read_text()
    table = (results / "results.md").read_text()
    assert table.count("| right") == 2
    unmeasured = [line for line in table.splitlines() if "unmeasured" in line]
    # A CPU compiles no kernels, and the ratios lack the setting that failed.
    assert [line.split()[1] for line in unmeasured] == ["W1,", "W2,", "W3,", "W4,", "Kernels"]
    for name in ("W1", "W2", "W3", "W4"):
        assert {f"qwen0.6b/{e}/{name}" for e in ("Octavo", BEST, DEFAULT)} <= set(record["figures"])
