"""Saving and restoring recurrent state never makes the host wait for the device."""

import numpy as np
import torch

from gpu_worker.kv_cache.pool import BlockLayout, KVPool
from gpu_worker.kv_cache.spec import LatentCacheSpec, StateCacheSpec
from gpu_worker.runner.state_copies import restore_states, save_states
from octavo_core.protocol.plan import StateCopy
from tests.null_device.checks import NEVER_AFTER_START_UP, forbidding
from tests.null_device.device import Kind


def test_a_snapshot_is_saved_and_restored_with_no_wait():
    specs = [StateCacheSpec(2**20)] * 3 + [LatentCacheSpec(512, 64, torch.bfloat16)]
    layout = BlockLayout(specs, [0] * 4, 16, snapshot_blocks=171)
    pool = KVPool(layout, 400, None, torch.device("cuda"), slots=3)
    copies = [StateCopy(row=1, block_ids=np.arange(0, 342, 2, dtype=np.int32))]
    with forbidding(NEVER_AFTER_START_UP, "copies of state") as calls:
        save_states(pool, copies, step=0)
        restore_states(pool, copies)
    assert calls[Kind.LAUNCH]
