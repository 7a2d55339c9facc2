"""Writing to the disk tier: from host memory in the background, and from the pool too at the end.

An entry is copied to a buffer and checked there, so no slot is held while the disk is slow.
"""

import logging
import threading
import time
from collections.abc import Sequence
from itertools import accumulate, compress

from gpu_worker.kv_connector.entries import Bytes, Entry, Key
from gpu_worker.kv_connector.host_tier import HostEntry, HostTier
from gpu_worker.kv_connector.tiers import (
    Disk,
    TieredStore,
    batch_blocks,
    batches,
    lay_out,
    new_scratch,
)
from octavo_core.protocol.kv_transfer import Tier

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


class Spiller:
    def __init__(self, store: TieredStore, host: HostTier, disk: Disk) -> None:
        self._store, self._host, self._disk = store, host, disk
        self._shape = store.shape
        self._spoiled: list[Key] = []  # since the thread took its batch
        self._thread = threading.Thread(target=self._spill, name="kv-spill", daemon=True)
        self._thread.start()

    def _spill(self) -> None:
        scratch = new_scratch(self._shape)
        while due := self._host.due_to_spill(batch_blocks(self._shape)):
            entries = [entry for entry, _ in due]
            self._spoiled.clear()
            try:
                self._write([(each.key, each.depth) for each in entries], scratch)
                self._disk.touch([each.key for each in entries])
            except Exception:
                logger.exception("KV could not be written to the disk tier, and is dropped.")
                time.sleep(RETRY_SECONDS)
            if self._store.host_tier is Tier.DISK:
                self._host.remove(entries)
            self._host.spilled(due)

    def forget(self, keys: list[Key]) -> None:
        """Once the tiers above have forgotten them."""
        self._spoiled.extend(keys)
        self._disk.forget(keys)

    def save_all(self, deadline: float) -> None:
        """While no plan runs: as much as there is time and room for, the most useful first."""
        listed: list[HostEntry | Entry] = [
            *self._host.entries(),
            *self._store.directory.inventory(),
        ]
        entries = list({each.key: each.depth for each in reversed(listed)}.items())
        ends = accumulate(self._shape.blocks_of(key.group) for key, _ in entries)
        entries = entries[: sum(end <= self._disk.capacity for end in ends)]
        keys = [key for key, _ in reversed(entries)]
        self._disk.touch(keys)  # so that those it lacks push out others
        self._write(entries, new_scratch(self._shape), deadline)
        self._disk.touch(keys)
        saved = sum(key in self._disk for key in keys)
        logger.info(
            "The disk tier has %d of the %d KV entries that were to be saved.", saved, len(keys)
        )

    def _write(
        self, entries: Sequence[tuple[Key, int]], scratch: Bytes, deadline: float = float("inf")
    ) -> None:
        lacking = [entry for entry in entries if entry[0] not in self._disk]
        keys = [key for key, _ in lacking]
        for batch in batches(self._shape, keys):
            if time.monotonic() >= deadline:
                return
            buffers = lay_out(self._shape, keys[batch], scratch)
            found = self._store.read_above_disk(keys[batch], buffers)
            whole = [(*entry, each) for entry, each in zip(lacking[batch], buffers, strict=True)]
            self._disk.write(list(compress(whole, found)))
            if self._spoiled:
                self._disk.forget(self._spoiled[:])

    def join(self, seconds: float) -> None:
        """Once the host tier is closed."""
        self._thread.join(seconds)
