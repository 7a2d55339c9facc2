"""Tells the scheduler, for the registry, which prefixes the tiers below the pool hold.

A tier only notes that an entry has changed. A thread of its own later looks where each such entry
is, so reports cannot overtake each other, and what came and went in between costs nothing.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.tiers import TieredStore
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.indexed_depths import is_indexed_depth
from octavo_core.protocol.kv_transfer import STATE, KVReport, Tier, TierChanges, TierUsage

logger = logging.getLogger(__name__)

Report = Callable[[KVReport], None]

GATHER_SECONDS = 0.05  # between reports, so that many steps' changes travel together
MAX_HASHES = 4096  # in one report


class TierReports:
    def __init__(self, shape: Shape, attention_rank: int) -> None:
        self._group = STATE if shape.snapshot_blocks else 0  # whose entries stand for prefixes
        self._attention_rank = attention_rank
        self._noted: dict[Key, int] = {}
        self._noting = threading.Lock()
        self._sending = threading.Lock()
        self._report: Report | None = None
        self._due, self._closed = threading.Event(), threading.Event()

    def note(self, entries: list[tuple[Key, int]]) -> None:
        """These have entered a tier or left it, or something else about a tier has changed."""
        if indexed := self._indexed(entries):
            with self._noting:
                self._noted |= indexed
        self._due.set()

    def start(self, store: TieredStore) -> None:
        threading.Thread(target=self._run, args=[store], name="kv-reports", daemon=True).start()

    def attach(self, store: TieredStore, report: Report) -> None:
        """Report all that the tiers hold, and from now on what changes."""
        with self._sending:
            self._report = report
            held = [(each.key, each.depth) for each in store.host.entries()] if store.host else []
            if store.disk is not None:
                held += store.disk.entries(self._group)
            for each in self._reports(store, self._indexed(held)):
                report(each)

    def detach(self) -> None:
        with self._sending:
            self._report = None

    def close(self) -> None:
        self.detach()
        self._closed.set()
        self._due.set()

    def _run(self, store: TieredStore) -> None:
        while self._due.wait() and not self._closed.is_set():
            self._due.clear()
            try:
                self._send(store)
            except Exception:
                logger.exception("A report on the KV tiers was lost.")
            if self._closed.wait(GATHER_SECONDS):
                return

    def _send(self, store: TieredStore) -> None:
        with self._sending:
            with self._noting:
                noted, self._noted = self._noted, {}
            if self._report:
                for each in self._reports(store, noted):
                    self._report(each)

    def _indexed(self, entries: Iterable[tuple[Key, int]]) -> dict[Key, int]:
        group = self._group
        return {k: depth for k, depth in entries if k.group == group and is_indexed_depth(depth)}

    def _reports(self, store: TieredStore, depths: dict[Key, int]) -> Iterator[KVReport]:
        keys = list(depths)
        for start in range(0, len(keys), MAX_HASHES):
            some = keys[start : start + MAX_HASHES]
            changes = TierChanges(
                attention_rank=self._attention_rank,
                hashes=[key.name[:HASH_BYTES] for key in some],
                depths=np.array([depths[key] for key in some], np.int32),
                tiers=np.array(list(map(store.tier_below, some)), np.uint8),
            )
            yield KVReport(changes=[changes], usage=_usage(store))
        if not keys:
            yield KVReport(usage=_usage(store))


def _usage(store: TieredStore) -> TierUsage:
    host = store.host.used if store.host and store.host_tier is Tier.HOST else 0
    if (disk := store.disk) is None:
        return TierUsage(host_blocks=host)
    return TierUsage(
        host_blocks=host, disk_blocks=disk.used, damaged_blocks=disk.damaged, disk_fault=disk.fault
    )
