"""Both kinds of `BlockMemory` move the right bytes. The CPU's shows that the test itself works."""

from contextlib import closing

import numpy as np
import pytest
import torch

from gpu_worker.kv_connector.array_memory import ArrayMemory
from gpu_worker.kv_connector.gpu_memory import GpuMemory
from tests.support.marks import each_device

pytestmark = each_device

BLOCKS, BLOCK_BYTES = 80, 2**20  # more than is bounced at once


@pytest.fixture
def pool(device):
    marks = torch.arange(BLOCKS, dtype=torch.uint8, device=device)
    return marks[:, None].repeat(1, BLOCK_BYTES)


@pytest.fixture
def memory(pool):
    with closing(GpuMemory(pool, 8) if pool.is_cuda else ArrayMemory(pool.numpy())) as memory:
        yield memory


def test_evicted_blocks_are_saved_before_the_next_step_overwrites_them(pool, memory):
    slots = memory.host_buffer(BLOCKS).reshape(BLOCKS, -1)
    for start in range(0, BLOCKS, 5):  # round and round the staging ring
        while memory.room_to_evict() < 5:
            pass
        block_ids = list(range(start, start + 5))[::-1]
        saved = memory.evict(block_ids, [slots[block] for block in block_ids])
        pool[start : start + 5] = 255
    saved.wait()
    assert (slots == np.arange(BLOCKS)[:, None]).all()


@pytest.mark.parametrize("pinned", [True, False])
def test_blocks_are_read_and_written_where_they_are_named(pool, memory, pinned):
    buffers = memory.host_buffer(BLOCKS) if pinned else np.empty(pool.numel(), np.uint8)
    buffers = buffers.reshape(BLOCKS, -1)
    order = np.random.default_rng(0).permutation(BLOCKS)
    memory.mark().wait()
    memory.read(order.tolist(), list(buffers))
    assert (buffers == order[:, None]).all()
    buffers.flags.writeable = pinned
    memory.write(range(BLOCKS), list(buffers))
    assert np.array_equal(pool.cpu().numpy(), buffers)
