"""Faults are planted in a real worker, through a module that Python imports as it starts."""

import os
import subprocess

import httpx2
import pytest
import torch

from gpu_worker.platform.cache_folder import cache_folder
from octavo import Client, SamplingParams
from tests.support.backends import fastest_ops
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.services import OCTAVO

PLANT = """
import os, pathlib, sys

if {"worker", "check", "gpu_worker.multiproc.rank_main"} & set(sys.orig_argv):
    from gpu_worker.kernels.native.ops import NativeOps

    right, attention = NativeOps.act_and_mul, NativeOps.attention
    if sys.orig_argv[-1] != "0":  # rank 0 of several is left sound
        NativeOps.act_and_mul = lambda ops, gate, *rest: right(ops, gate.roll(1, 1), *rest)

    def crashes_once(*args):
        if (flag := pathlib.Path(__file__).with_name("crash")).exists():
            flag.unlink()
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return attention(*args)

    NativeOps.attention = crashes_once
"""
PROMPT = [5, 9, 77, 3]


@pytest.fixture
def planted(tmp_path):
    """The environment of a process with a wrong activation, and a cache of its own for faults."""
    (tmp_path / "sitecustomize.py").write_text(PLANT)
    fastest_ops(torch.device("cpu"))  # compiles the kernels, which that cache then shares
    (tmp_path / "cache/octavo").mkdir(parents=True)
    (tmp_path / "cache/octavo/kernels").symlink_to(cache_folder() / "kernels")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


def assert_serves_right_and_says_so(router, folder):
    with Client(router.grpc_address) as client:
        result = client.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8))
    assert list(result.outputs[0].token_ids) == greedy(reference_model(folder), PROMPT, 8)
    [finding] = httpx2.get(f"{router.http_url}/doctor").json()["findings"]
    assert finding["code"] == "step_down"
    assert finding["evidence"] == "In use are activation: PyTorch; replay: eager steps."


def test_serve_outlives_a_crash_and_a_wrong_kernel_at_start(cluster, folder, planted, tmp_path):
    (tmp_path / "crash").touch()
    server = cluster.serve(folder, device="cpu", env=planted).ready()
    assert_serves_right_and_says_so(server, folder)
    assert "An earlier start met a CUDA fault" in server.log
    assert "The activation kernel of native" in server.log


@pytest.mark.slow
def test_ranks_step_down_together_and_a_metric_counts_it(cluster, folder, planted):
    scheduler = cluster.scheduler()
    worker = cluster.worker(folder, scheduler, device="cpu", tensor_parallel_size=2, env=planted)
    assert_serves_right_and_says_so(cluster.router(scheduler).ready(), folder)
    assert "failed its check (on another rank)" in worker.log
    assert "octavo:worker_kernel_step_downs 2.0" in httpx2.get(f"{worker.http_url}/metrics").text


@pytest.mark.slow
def test_check_prints_each_error_and_speed_and_fails_on_a_wrong_kernel(folder, planted):
    def check(env):
        command = [*OCTAVO, "check", str(folder), "--device", "cpu"]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    sound, wrong = check({}), check(planted)
    assert (sound.returncode, wrong.returncode) == (0, 1)
    assert "Gop/s" in sound.stdout and "GB/s" in sound.stdout and "FAILED" not in sound.stdout
    assert "logits are finite" in sound.stdout
    failed = {line.split()[0] for line in wrong.stdout.splitlines() if "FAILED" in line}
    assert failed == {"activation"}
