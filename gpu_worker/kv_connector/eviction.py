"""Copies the entries that a plan evicts to the host tier, before their blocks are overwritten.

A block that the plan itself will write is copied in step order. One that is given to a load is left
to that load's thread, which spares the steps. For lack of room, the first to be evicted are
dropped: those are the tails of prefixes.
"""

from collections.abc import Sequence
from itertools import accumulate, chain

from gpu_worker.kv_connector.entries import Entry
from gpu_worker.kv_connector.host_tier import HostTier, Reserved
from gpu_worker.kv_connector.load import Load
from gpu_worker.kv_connector.memory import BlockMemory


def save_evicted(
    entries: Sequence[Entry], loads: Sequence[Load], host: HostTier, memory: BlockMemory
) -> None:
    """From the steps' thread, before the plan's loads are started."""
    wanted = [entry.key for load in loads for entry in reversed(load.entries)]
    reserved = host.reserve(entries, spared=wanted)
    try:
        for load in loads:
            _leave_to(load, reserved, host)
        _copy_now([each for each in reserved if not each[1].filled], host, memory)
    finally:
        if dropped := [kept for _, kept in reserved if not kept.filled]:
            host.remove(dropped)


def _leave_to(load: Load, reserved: Reserved, host: HostTier) -> None:
    blocks = {block for entry in load.entries for block in entry.block_ids}
    own = [(entry, kept) for entry, kept in reserved if blocks.issuperset(entry.block_ids)]
    slots = [zip(entry.block_ids, host.buffers(kept), strict=True) for entry, kept in own]
    load.evictions = dict(chain.from_iterable(slots))
    host.filling((kept for _, kept in own), load.evicted)


def _copy_now(reserved: Reserved, host: HostTier, memory: BlockMemory) -> None:
    room = memory.room_to_evict()
    ends = accumulate(len(kept.slots) for _, kept in reserved)
    if fitting := reserved[: sum(end <= room for end in ends)]:
        block_ids = [block for entry, _ in fitting for block in entry.block_ids]
        buffers = [buffer for _, kept in fitting for buffer in host.buffers(kept)]
        host.filling([kept for _, kept in fitting], memory.evict(block_ids, buffers))
