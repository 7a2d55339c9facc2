"""KV tiers on a GPU: the memory that they take, and copies that never make a step wait."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gpu_worker.kv_connector import gpu_memory
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.kv_connector.entries import Shape, pack
from gpu_worker.kv_connector.gpu_memory import BOUNCE_BUFFERS, GpuMemory, bounce_bytes
from octavo import LLM, SamplingParams
from octavo.bench.presets import write_shape
from octavo_core.protocol.kv_transfer import NO_ENTRIES, KVChanges, Tier
from tests.null_device.checks import NEVER_AFTER_START_UP, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import HYBRID, QWEN, Model
from tests.support.driving import random_prompts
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


def test_many_threads_pin_no_more_than_was_counted_at_start_up(memory, monkeypatch):
    assert sum(each.nbytes for each in memory._bounces.queue) == bounce_bytes(BLOCK_BYTES)
    monkeypatch.setattr(torch, "empty", Mock(side_effect=AssertionError("it allocates")))
    buffers = np.ones((2 * BOUNCE_BUFFERS, 3, BLOCK_BYTES), np.uint8)
    with forbidding(NEVER_AFTER_START_UP, "copies"), ThreadPoolExecutor(len(buffers)) as threads:
        list(threads.map(lambda into: memory.read(range(3), list(into)), buffers))
    assert not buffers.any()


@pytest.mark.parametrize("call", ["reached", "wait"])
def test_a_thread_that_may_drop_a_mark_is_first_given_its_gpu(memory, monkeypatch, call):
    marks, seen = [memory.mark()], []
    weakref.finalize(marks[0], lambda: seen.append(("dropped", threading.get_ident())))
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda at: seen.append((at, threading.get_ident()))
    )
    peer = threading.Thread(target=lambda: getattr(marks.pop(), call)())
    peer.start()
    peer.join()
    assert seen == [(torch.device("cuda:0"), peer.ident), ("dropped", peer.ident)]


def test_closing_frees_the_device_though_the_connector_is_still_held():
    gc.collect()
    before = torch.cuda.memory_allocated()
    memory = GpuMemory(torch.empty(20, BLOCK_BYTES, dtype=torch.uint8, device="cuda"), 10)
    assert torch.cuda.memory_allocated() >= before + 30 * BLOCK_BYTES
    memory.close()
    assert torch.cuda.memory_allocated() == before


def test_a_recurrent_models_prefix_leaves_and_returns_with_no_sync(tmp_path):
    settings = {"device": "cuda", "load_format": "dummy", "kernel_check": "off"}
    settings |= {"enforce_eager": True, "max_num_seqs": 2, "max_model_len": 2048}
    settings |= {"num_gpu_blocks_override": 1024, "kv_offloading_size": 0.5}
    first, *others = random_prompts([2000] * 10, 100_000)
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, detokenize=False)
    with LLM(str(write_shape(HYBRID, tmp_path)), **settings) as llm:
        directory = llm._loop._engine.kv_connector.store.directory
        with forbidding(NEVER_AFTER_START_UP, "with tiers") as calls:
            llm.generate([first], params, use_tqdm=False)
            keys = [entry.key for entry in directory.inventory()]
            for prompt in others:
                llm.generate([prompt], params, use_tqdm=False)
            assert not any(directory.has(keys))
            [again] = llm.generate([first], params, use_tqdm=False)
    assert again.num_cached_tokens == 1984
    assert calls[Kind.LAUNCH]["copy to the device"] > 1984 // 16


def test_the_staging_ring_comes_out_of_the_pool(tmp_path):
    settings, sizes = {"gpu_memory_utilization": 0.2, "enforce_eager": True}, []
    for tier in ({}, {"kv_offloading_size": 0.25}):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        with closing(Model(QWEN, settings=settings | tier).load(tmp_path)) as runner:
            sizes.append((runner.spec.num_blocks, torch.cuda.memory_allocated()))
    (plain_blocks, plain_bytes), (blocks, allocated) = sizes
    assert plain_blocks / 16 < plain_blocks - blocks <= 2 * 8192 // 16
    assert allocated <= plain_bytes + 2**22
