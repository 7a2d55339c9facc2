"""Copies of recurrent state between a request's slot and the blocks of a snapshot.

They are queued on the device between steps, and wait for nothing. Few steps have any, so they are
no part of a graph or a native replay, and the other steps pay nothing for them.
"""

from collections.abc import Iterable

from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.platform.copies import to_device
from octavo_core.protocol.plan import Plan, StateCopy


def restore_states(pool: KVPool, restores: Iterable[StateCopy]) -> None:
    for copy in restores:
        pool.restore_state(copy.row, *to_device([copy.block_ids], pool.slots.device))


def clear_states(pool: KVPool, plan: Plan) -> None:
    """A new request ignores what its slot holds, but an early snapshot would carry some of it."""
    if pool.slots.numel():
        for request in plan.new_requests:
            if not request.computed:
                pool.slots[request.row].zero_()


def save_states(pool: KVPool, saves: Iterable[StateCopy], step: int) -> None:
    for copy in saves:
        if copy.step == step:
            pool.save_state(copy.row, *to_device([copy.block_ids], pool.slots.device))
