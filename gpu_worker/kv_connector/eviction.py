"""Copies the entries that a plan evicts to the host tier, before their blocks are overwritten.

A block that the plan itself will write is copied in step order. One that is given to a load is left
to that load's thread, which spares the steps. For lack of room, the first to be evicted are
dropped: those are the tails of prefixes.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate

from gpu_worker.kv_connector.entries import Bytes, Entry
from gpu_worker.kv_connector.host_tier import HostTier, Reserved
from gpu_worker.kv_connector.load import Load
from gpu_worker.kv_connector.memory import BlockMemory

logger = logging.getLogger(__name__)


class Evictor:
    def __init__(self, host: HostTier, memory: BlockMemory) -> None:
        self._host, self._memory = host, memory
        self._has_warned = False

    def save(self, entries: Sequence[Entry], loads: Sequence[Load]) -> None:
        """From the steps' thread, before the plan's loads are started."""
        wanted = [entry.key for load in loads for entry in reversed(load.entries)]
        reserved = self._host.reserve(entries, spared=wanted)
        try:
            for load in loads:
                self._leave_to(load, reserved)
            self._copy_now([(entry, kept) for entry, kept in reserved if not kept.filled])
        finally:
            if dropped := [kept for _, kept in reserved if not kept.filled]:
                self._host.remove(dropped)

    def _leave_to(self, load: Load, reserved: Reserved) -> None:
        blocks = {block for entry in load.entries for block in entry.block_ids}
        own = [(entry, kept) for entry, kept in reserved if blocks.issuperset(entry.block_ids)]
        load.evictions = dict(zip(*self._blocks_and_slots(own), strict=True))
        self._host.filling((kept for _, kept in own), load.evicted)

    def _copy_now(self, reserved: Reserved) -> None:
        room = self._memory.room_to_evict()
        ends = accumulate(len(kept.slots) for _, kept in reserved)
        if fitting := reserved[: sum(end <= room for end in ends)]:
            copied = self._memory.evict(*self._blocks_and_slots(fitting))
            self._host.filling((kept for _, kept in fitting), copied)
        if len(fitting) < len(reserved) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The pool evicts KV faster than it can be sent to host memory. No step waits for "
                "that, so some is dropped and will be computed again. This is logged once."
            )

    def _blocks_and_slots(self, reserved: Reserved) -> tuple[list[int], list[Bytes]]:
        block_ids = [block for entry, _ in reserved for block in entry.block_ids]
        return block_ids, [slot for _, kept in reserved for slot in self._host.buffers(kept)]
