"""KV tiers on a GPU: the memory that they take, and copies that never make a step wait."""

import gc
import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from gpu_worker.kv_connector import gpu_memory
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.kv_connector.entries import Shape, pack
from gpu_worker.kv_connector.gpu_memory import GpuMemory
from octavo_core.protocol.kv_transfer import NO_ENTRIES, KVChanges, Tier
from tests.null_device.checks import NEVER_AFTER_START_UP, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import QWEN, Model
from tests.support.kv_ranks import chain, eventually, plan_of

BLOCK_BYTES = 2**20


@pytest.fixture
def memory():
    pool = torch.empty(200, BLOCK_BYTES, dtype=torch.uint8, device="cuda")
    with closing(GpuMemory(pool, staging_blocks=10)) as memory:
        yield memory


def test_an_eviction_is_two_launches_and_waits_for_nothing(memory, monkeypatch):
    link = threading.Event()  # the sending thread's own waits would be counted too
    with monkeypatch.context() as patch:
        patch.setattr(gpu_memory.Event, "wait", lambda _: link.wait())
        shape = Shape("a" * 32, groups=1, block_bytes=BLOCK_BYTES, snapshot_blocks=0)
        connector, entries = RankConnector(shape, memory, host_blocks=100), chain("a", range(12))
        changes = KVChanges(
            attention_rank=0,
            dropped=NO_ENTRIES.block_ids,
            evicted=pack(entries[::-1]),
            cached=pack(chain("b", range(12))),
        )
        with forbidding([*NEVER_AFTER_START_UP, Kind.EVENT_WAIT], "an eviction") as calls:
            connector.before_launch(plan_of([changes]))
            connector.after_launch(plan_of([changes]))
    assert calls[Kind.LAUNCH].total() == 2  # the ids, and the gather
    tiers = [connector.store.tier_below(entry.key) for entry in entries]
    assert tiers == [Tier.HOST] * 10 + [Tier.NONE] * 2
    with forbidding(NEVER_AFTER_START_UP, "sending to the host") as calls:
        link.set()
        eventually(lambda: memory.room_to_evict() == 10)
    assert calls[Kind.LAUNCH] == {"copy to the host": 10}
    connector.close()


@pytest.mark.parametrize("kind", ["registered", "pageable", "read-only"])
def test_copies_go_through_pinned_memory_whatever_the_buffers(memory, kind):
    blocks = 20
    buffers = memory.host_buffer(blocks).reshape(blocks, -1)
    if kind in ("pageable", "read-only"):
        buffers = np.empty_like(buffers)
    buffers[:] = 1
    with forbidding(NEVER_AFTER_START_UP, "copies") as calls:
        memory.read(range(blocks), list(buffers))
        buffers.flags.writeable = kind != "read-only"
        memory.write(range(blocks), list(buffers))
    assert calls[Kind.LAUNCH] == {"copy to the host": blocks, "copy to the device": blocks}
    assert not buffers.any()


def test_the_staging_ring_comes_out_of_the_pool(tmp_path):
    settings, sizes = {"gpu_memory_utilization": 0.2, "enforce_eager": True}, []
    for tier in ({}, {"kv_offloading_size": 0.25}):
        with closing(Model(QWEN, settings=settings | tier).load(tmp_path)) as runner:
            sizes.append((runner.spec.num_blocks, torch.cuda.memory_allocated()))
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    (plain_blocks, plain_bytes), (blocks, allocated) = sizes
    assert plain_blocks / 16 < plain_blocks - blocks <= 2 * 8192 // 16
    assert allocated <= plain_bytes + 2**22
