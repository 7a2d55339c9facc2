"""The script for a GPU machine with no network, run on a fake checkout with fake wheels."""

import json
import runpy
import shutil
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import psutil
import pytest

from tests.support.programs import ROOT
from tests.support.services import wait_for

SCRIPT = ROOT / "scripts" / "gpu_run.py"
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

MARK = "pytest.mark" + ".gpu"  # in two parts, or this file would be taken for one with GPU tests
FAKE_TESTS = {
    "test_marked.py": f"@{MARK}\ndef test_one(): ...",
    "test_large.py": f"@{MARK}(alone=True)\ndef test_one(): ...",
    "test_plain.py": "def test_one(backend): ...",
    "kernels/conftest.py": f"@pytest.fixture(params=[P(marks={MARK})])\ndef backend(): ...",
    "kernels/test_fixture.py": "def test_one(backend): ...",
    "kernels/test_neither.py": "def test_one(): ...",
}
FAKE_TORCH = """
import os, types
__version__ = "fake"
cuda = types.SimpleNamespace(get_device_name=lambda: os.environ["FAKE_CARD"])
"""
# Of pytest and of the benchmarks.
FAKE_PROGRAM = """
import json, os, sys
print(json.dumps(sys.argv[1:]))
sys.exit(os.environ.get("FAKE_FAILS_ON") in sys.argv)
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    files = {f"tests/{name}": text for name, text in FAKE_TESTS.items()}
    files |= {"benchmarks/gpu_figures.py": FAKE_PROGRAM, "scripts/gpu_run.py": SCRIPT.read_text()}
    files |= {"benchmarks/kernel_speed.py": FAKE_PROGRAM}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for folder, name, text in [("server", "torch", FAKE_TORCH), ("tests", "pytest", FAKE_PROGRAM)]:
        (tmp_path / ".gpu-wheels" / folder).mkdir(parents=True)
        with zipfile.ZipFile(tmp_path / ".gpu-wheels" / folder / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", text)
    monkeypatch.setenv("FAKE_CARD", "a fake card")
    return tmp_path


def run(checkout, *arguments):
    command = [sys.executable, "scripts/gpu_run.py", *arguments, "--results", "out"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


def test_only_files_with_gpu_tests_are_named_and_large_tests_run_alone(checkout):
    assert run(checkout, "tests", "--workers", "3", "-x").returncode == 0
    large, tests = str(checkout / "tests/test_large.py"), checkout / "tests"
    alone, parallel = (
        json.loads((checkout / "out" / f"{name}.log").read_text())[2:]
        for name in ("alone", "parallel")
    )
    assert alone == ["-m", "gpu(alone=True)", large, "-x"]
    files = [str(tests / "kernels/test_fixture.py"), large, str(tests / "test_marked.py")]
    assert parallel == ["-m", "gpu and not gpu(alone=True)", "-n", "3", *files, "-x"]


def test_a_failure_in_the_first_part_fails_the_run_and_does_not_stop_it(checkout, monkeypatch):
    monkeypatch.setenv("FAKE_FAILS_ON", "gpu(alone=True)")
    result = run(checkout, "tests")
    assert result.returncode == 1
    assert result.stdout.index("FAILED") < result.stdout.index("passed")


def test_tests_that_would_all_be_skipped_do_not_pass(checkout, monkeypatch):
    monkeypatch.delenv("FAKE_CARD")
    result = run(checkout, "tests")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "PyTorch sees no GPU here.")


def test_the_figures_need_no_test_wheels_and_get_what_is_left_of_the_time(checkout):
    shutil.rmtree(checkout / ".gpu-wheels/tests")
    assert "run `download`" in run(checkout, "tests").stderr
    given = json.loads(run(checkout, "figures", "llama8b", "--vllm-path", "peer").stdout)
    flags = dict(zip(given[::2], given[1::2], strict=True))
    assert float(flags.pop("--seconds")) < 570
    assert flags == {
        "--shapes": "llama8b",
        "--results": str(checkout / "out"),
        "--vllm-path": "peer",
    }


def test_the_kernels_are_timed_on_the_gpu_and_their_table_is_kept(checkout, monkeypatch):
    assert run(checkout, "kernels").returncode == 0
    assert json.loads((checkout / "out/kernels.log").read_text()) == ["--device", "cuda"]
    monkeypatch.setenv("FAKE_FAILS_ON", "cuda")
    failed = run(checkout, "kernels")
    assert (failed.returncode, failed.stdout.splitlines()[-1]) == (1, "FAILED")


def test_at_the_deadline_a_command_is_interrupted_and_its_children_are_ended(tmp_path, monkeypatch):
    log, real_wait = tmp_path / "log", subprocess.Popen.wait
    # A shell's background job ignores the interrupt.
    command = ["sh", "-c", "trap 'echo interrupted; exit' INT; sleep 600 & echo $!; wait"]

    def expire_once_it_runs(process, timeout):
        monkeypatch.setattr(subprocess.Popen, "wait", real_wait)
        wait_for(log.read_text)
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", expire_once_it_runs)
    assert script.run_until(time.monotonic(), command, None, log) == "RAN OUT OF TIME"
    child, last_words = log.read_text().split()
    assert last_words == "interrupted"

    def ended():
        try:
            return psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(ended, "the child to end")


def test_the_files_that_it_finds_hold_every_gpu_test():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    holding = {ROOT / line.partition("::")[0] for line in lines if "::" in line}
    assert holding
    assert holding <= set(script.gpu_test_files(ROOT / "tests"))
