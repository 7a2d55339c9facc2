"""A rank with a real connector and no model. Each entry's bytes are a marker made of its key."""

import threading
import time
from functools import partial
from hashlib import shake_128
from itertools import count
from queue import Queue

import numpy as np

from gpu_worker.kv_connector.array_memory import ArrayMemory
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.kv_connector.disk import DiskTier
from gpu_worker.kv_connector.entries import Entry, Key, Shape, pack
from gpu_worker.kv_connector.transport import PeerFailed
from octavo_core.protocol.kv_transfer import KVChanges, KVLoad, KVQuery, Tier
from octavo_core.protocol.plan import Plan

SHAPE = Shape("a" * 32, groups=1, block_bytes=4096, snapshot_blocks=0)
PATIENCE = 20.0
_NONE = np.empty(0, np.int32)


def name_of(prefix, depth):
    return f"{prefix}:{depth}".encode().ljust(16, b".")


def chain(prefix, blocks, group=0):
    """The entries of a prefix that lies in these blocks, head first."""
    return [Entry(Key(group, name_of(prefix, i)), i, [block]) for i, block in enumerate(blocks, 1)]


def marker(key, shape=SHAPE):
    digest = shake_128(b"%d" % key.group + key.name).digest(64)
    return np.tile(np.frombuffer(digest, np.uint8), shape.bytes_of(key.group) // 64)


def plan_of(changes=(), **fields):
    empty = ["released_rows", "block_groups", "block_rows", "block_columns", "block_ids"]
    blank = dict.fromkeys([*empty, "rows", "counts", "drafts"], _NONE) | {"new_requests": ()}
    return Plan(number=0, kv_changes=changes, **blank | fields)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Gate:
    """A fake `Mark`, which is reached once it is opened."""

    def __init__(self):
        self._event = threading.Event()
        self.open, self.reached = self._event.set, self._event.is_set

    def wait(self):
        assert self._event.wait(PATIENCE)


class FakeTransport:
    """Its peers are ranks of this process. One that is `frozen` never sends a byte."""

    def __init__(self, peers=(), shape=SHAPE):
        self.peers, self._shape = dict(peers), shape

    def serve(self, holder):
        return None

    def ask(self, peer, names, waits):
        return self._holder(peer).holdings(names, PATIENCE * waits)

    def pull(self, peer, keys, seconds):
        while peer == "frozen":
            time.sleep(0.002)
            yield []
        for place, key in enumerate(keys):
            buffer = np.empty(self._shape.bytes_of(key.group), np.uint8)
            if self._holder(peer).read([key], [buffer]) == [True]:
                yield [(place, buffer)]

    def close(self):
        pass

    def _holder(self, peer):
        if peer not in self.peers:
            raise PeerFailed("it is gone")
        return self.peers[peer].connector.store


class Rank:
    def __init__(self, blocks=16, shape=SHAPE, memory=ArrayMemory, disk=None, **options):
        """`disk` is a folder and a size in blocks."""
        self.shape = shape
        self.pool = np.zeros((blocks, shape.block_bytes), np.uint8)
        self.memory = memory(self.pool)
        if disk:
            folder, size = disk
            options.setdefault("buffer_blocks", size)
            options["open_disk"] = partial(DiskTier, str(folder), size * shape.block_bytes, shape)
        self.connector = RankConnector(shape, self.memory, **options)
        self.close, self._ids = self.connector.close, count()
        self.attach()

    def attach(self):
        """Returns the inventory."""
        self.reports, self._loaded, self._holdings = [], Queue(), Queue()
        lists = self.reports, self._loaded, self._holdings
        self.connector.attach(partial(self._take, *lists))
        return list(self.shape.unpack(*self.reports[0].inventory))

    @staticmethod
    def _take(reports, loaded, holdings, report):
        reports.append(report)
        for queue, items in (loaded, report.loaded), (holdings, report.holdings):
            for each in items:
                queue.put(each)

    def step(self, *, compute=(), evict=(), drop=(), cached=(), plan=None, **more):
        """One plan. It writes the markers of the entries that it is to `compute`."""
        changes = KVChanges(
            attention_rank=0,
            dropped=np.array([entry.block_ids[0] for entry in drop], np.int32),
            evicted=pack(evict),
            cached=pack([*compute, *cached]),
            **more,
        )
        self.connector.before_launch(launched := plan_of([changes], **plan or {}))
        for entry in compute:
            self.pool[entry.block_ids] = marker(entry.key, self.shape).reshape(
                -1, len(self.pool[0])
            )
        self.connector.after_launch(launched)

    def pass_through(self, *prefixes):
        """Each is computed and then evicted, tail first."""
        for entries in prefixes:
            self.step(compute=entries)
            self.step(evict=entries[::-1])

    def start_load(self, entries, peer=None, seconds=PATIENCE, **changes):
        peers = (peer,) if peer else ()
        load = KVLoad(id=next(self._ids), entries=pack(entries), peer=peers, seconds=seconds)
        self.step(loads=[load], **changes)
        return load.id

    def loaded(self):
        return self._loaded.get(timeout=PATIENCE)

    def load(self, entries, **options):
        """Returns their sources, having checked each one that is said to have arrived."""
        self.start_load(entries, **options)
        sources = list(map(Tier, self.loaded().sources))
        for entry, source in zip(entries, sources, strict=True):
            assert not source or self.holds(entry)
        return sources

    def holds(self, entry):
        return np.array_equal(self.pool[entry.block_ids].ravel(), marker(entry.key, self.shape))

    def ask(self, entries, peer=None, waits=False):
        names, peers = [entry.key.name for entry in entries], (peer,) if peer else ()
        query = KVQuery(id=next(self._ids), attention_rank=0, names=names, peer=peers, waits=waits)
        self.connector.ask(query)
        return self._holdings.get(timeout=PATIENCE)

    def tiers(self, entries, **options):
        rows = self.ask(entries, **options).tiers.reshape(-1, len(entries))
        return [Tier(rows[entry.key.group, place]) for place, entry in enumerate(entries)]

    def registered(self):
        """What a registry would make of its reports: the tier of each hash."""
        found = {}
        for changes in (each for report in list(self.reports) for each in report.changes):
            found |= dict(zip(changes.hashes, map(Tier, changes.tiers), strict=True))
        return {name: tier for name, tier in found.items() if tier}
