"""How large the KV pool and the context are made, on a CPU and on a GPU."""

import logging
from unittest.mock import Mock

import psutil
import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.selfcheck.faults import FaultNote
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.builder import load_runner
from gpu_worker.startup.parts import RunnerParts
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.protocol.replica import KVGroupSpec
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import Driver, load

BLOCK_BYTES = 2 * 3 * 2 * 16 * 4 * 4  # keys and values, layers, heads, width, tokens, float32


def with_memory_for(blocks, monkeypatch):
    monkeypatch.setattr(
        kv_sizing, "available_memory", lambda: blocks * BLOCK_BYTES / kv_sizing.CPU_SHARE
    )


def test_the_context_is_the_longest_that_fits_and_the_log_says_so(tiny_folder, monkeypatch, caplog):
    with_memory_for(10.5, monkeypatch)
    with caplog.at_level(logging.INFO):
        runner = load(tiny_folder, num_gpu_blocks_override=None)
    assert (runner.spec.num_blocks, runner.spec.model.max_model_len) == (10, 41)
    assert (
        sum(c.keys.nbytes + c.values.nbytes for c in runner.model_forward.pool.caches)
        == 10 * BLOCK_BYTES
    )
    assert "holds 40 tokens" in caplog.text
    assert "context is 41 tokens: the most that fits, of the model's 256" in caplog.text
    assert "from the request, then generation_config.json" in caplog.text


def test_a_draft_model_shares_the_memory(tiny_folder, monkeypatch):
    with_memory_for(10.5, monkeypatch)
    runner = load(tiny_folder, num_gpu_blocks_override=None, spec_model=str(tiny_folder))
    assert runner.spec.num_blocks == 5


def test_a_cpu_pool_is_no_larger_than_its_rows_can_fill(tiny_folder, monkeypatch):
    with_memory_for(10**6, monkeypatch)
    runner = load(tiny_folder, num_gpu_blocks_override=None, max_num_seqs=3, max_model_len=10)
    assert runner.spec.num_blocks == 9


@pytest.mark.parametrize(
    ("token_bytes", "context", "tokens"),
    [(2**16, 2048, 32_768), (2**16, 40_960, 4 * 40_960), (2**13, 2048, 2**30 // 2**13)],
)
def test_a_cpu_pool_does_not_grow_with_a_large_machine(token_bytes, context, tokens):
    demand = kv_sizing.KVDemand([KVGroupSpec()], 16, 16 * token_bytes, step_tokens=512)
    assert 16 * kv_sizing.cpu_blocks(256, context, demand, room=2**42) == tokens


def test_an_attention_ranks_pool_leaves_room_for_its_exchange(tmp_path, monkeypatch):
    with_memory_for(3000, monkeypatch)
    monkeypatch.setattr(Group, "min", lambda _, value: value)
    monkeypatch.setattr(Group, "gather", lambda group, value: [value] * group.size)
    folder = str(write_checkpoint(tmp_path, "mixtral"))
    settings = WorkerSettings(device="cpu", block_size=4, kernel_check="off")
    alone, one_of_four = (load_runner(folder, settings, Group(dp_size=n)).spec for n in (1, 4))
    received = 4 * 512 * 96 * 4  # ranks, tokens, hidden size, float32
    assert (alone.num_blocks - one_of_four.num_blocks) * BLOCK_BYTES > 2 * received


def test_a_cpu_pool_takes_no_memory_until_it_is_used(tiny_folder, tiny_runner):
    before = psutil.Process().memory_info().rss
    runner = load(tiny_folder, num_gpu_blocks_override=2**30 // BLOCK_BYTES)
    Driver(runner, num_blocks=8).generate([[1, 2, 3]], Sampling(max_tokens=3))
    assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize(
    ("settings", "room"),
    [({}, 6750), ({"max_num_batched_tokens": 64}, 6000), ({"enforce_eager": True}, 7000)],
)
def test_the_gpu_pool_leaves_scratch_memory_for_graphs(tiny_folder, monkeypatch, settings, room):
    """A step takes 1,000 bytes, and the largest graph has 2,048 tokens or a step's budget."""
    settings = WorkerSettings(**{"max_num_batched_tokens": 8192} | settings)
    cpu, group = torch.device("cpu"), Group.single()
    step_down = StepDown(settings, group, cpu, FaultNote("tiny", cpu))
    parts = RunnerParts(str(tiny_folder), settings, group, cpu, step_down)
    cuda = Mock(memory_reserved=lambda _: 0, max_memory_reserved=lambda _: 1000)
    cuda.mem_get_info.return_value = (13_000, 20_000)
    monkeypatch.setattr(torch, "cuda", cuda)
    assert kv_sizing.gpu_room(parts.device, Mock(), 0.75, parts.graph_share, 20_000) == room


@pytest.mark.parametrize(
    ("utilization", "others", "room"), [(0.45, 0, 19), (0.45, 36, 19), (0.9, 0, 55), (0.9, 20, 39)]
)
def test_a_worker_takes_its_share_of_a_gpu_whatever_others_hold(
    monkeypatch, caplog, utilization, others, room
):
    """In GiB: the card has 80, the weights take 16 and a step 1. A crowded card keeps 4 free."""
    gib = kv_sizing.GIB
    cuda = Mock(memory_reserved=lambda _: 0, max_memory_reserved=lambda _: gib)
    cuda.mem_get_info.return_value = ((80 - others - 16) * gib, 80 * gib)
    monkeypatch.setattr(torch, "cuda", cuda)
    assert kv_sizing.gpu_room(None, Mock(), utilization, 0, (80 - others) * gib) == room * gib
    assert ("other processes leave only 60.0" in caplog.text) == (others == 20)


@pytest.mark.gpu(alone=True)
def test_a_measured_gpu_pool_leaves_room_for_the_largest_step(tiny_folder):
    runner = load(tiny_folder, device="cuda", num_gpu_blocks_override=None, block_size=16)
    run_dummy_steps(runner)
    free, total = torch.cuda.mem_get_info()
    runner.close()
    assert 0.02 < free / total < 0.15
