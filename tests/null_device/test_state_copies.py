"""Recurrent state on a GPU: the memory for its slots, and copies that never make the host wait."""

import gc
from contextlib import closing

import numpy as np
import pytest
import torch

from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import LatentCacheSpec, StateCacheSpec
from gpu_worker.runner.state_copies import restore_states, save_states
from octavo_core.protocol.plan import StateCopy
from tests.null_device.checks import NEVER_AFTER_START_UP, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import HYBRID, Model


def test_a_snapshot_is_saved_and_restored_with_no_wait():
    specs = [StateCacheSpec(2**20)] * 3 + [LatentCacheSpec(512, 64, torch.bfloat16)]
    layout = BlockLayout(specs, [0] * 4, 16, snapshot_blocks=171)
    pool = KVPool(layout, 400, None, torch.device("cuda"), slots=3)
    copies = [StateCopy(row=1, block_ids=np.arange(0, 342, 2, dtype=np.int32))]
    with forbidding(NEVER_AFTER_START_UP, "copies of state") as calls:
        save_states(pool, copies, step=0)
        restore_states(pool, copies)
    assert calls[Kind.LAUNCH]


@pytest.fixture
def empty_card():
    """A workspace of cuBLAS pins its whole segment, which would count against the next test."""

    def empty():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    empty()
    yield
    empty()


@pytest.mark.usefixtures("empty_card")
@pytest.mark.parametrize(("context", "least", "most"), [(None, 0.48, 0.5), (262_144, 0.1, 0.4)])
def test_slots_and_pool_share_what_a_step_leaves_of_a_small_card(tmp_path, context, least, most):
    """The slots of --max-num-seqs fit in half of what the weights leave, but not beside a step."""
    share = 0.0375
    settings = {"gpu_memory_utilization": share, "max_model_len": context, "enforce_eager": True}
    free, total = torch.cuda.mem_get_info()
    with closing(Model(HYBRID, settings=settings).load(tmp_path)) as runner:
        pool = runner.model_forward.pool
        assert least < pool.slots.nbytes / (pool.slots.nbytes + pool._memory.nbytes) < most + 0.001
        assert share - 0.006 < (free - torch.cuda.mem_get_info()[0]) / total < share + 0.001
