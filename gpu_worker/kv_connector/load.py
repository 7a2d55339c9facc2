"""One `KVLoad`: fills blocks of the pool from the rank's own tiers, and the rest from a peer.

Each load has a thread of its own, so a frozen peer or a slow disk delays no other. Only that thread
writes to the load's blocks, and reporting the end is the last thing that it does.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, compress

import numpy as np

from gpu_worker.kv_connector.entries import Bytes, Entry
from gpu_worker.kv_connector.host_tier import HostTier
from gpu_worker.kv_connector.memory import BlockMemory, Mark, PendingCopy
from gpu_worker.kv_connector.tiers import Read, TieredStore, batches, lay_out, new_scratch
from gpu_worker.kv_connector.transport import NO_TRANSPORT, PeerFailed, Transport
from octavo_core.protocol.kv_transfer import KVLoad, KVLoaded, Tier

logger = logging.getLogger(__name__)


class _Stopped(Exception):
    """The load was cancelled, or its time is up."""


class Load:
    def __init__(
        self,
        order: KVLoad,
        store: TieredStore,
        memory: BlockMemory,
        transport: Transport | None,
        shard: int,
    ) -> None:
        self.id = order.id
        self.entries = list(store.shape.unpack(order.entries))
        # By block: the host slot to which it first copies what the block held.
        self.evictions: dict[int, Bytes] = {}
        self.evicted = PendingCopy()
        self._order, self._shard = order, shard
        self._store, self._shape, self._memory = store, store.shape, memory
        self._transport = transport
        self._sources = np.zeros(len(self.entries), np.uint8)
        self._cancelled = False
        self._deadline = time.monotonic() + order.seconds
        self._thread: threading.Thread | None = None

    def start(self, ended: Callable[[KVLoaded], None]) -> None:
        """From the steps' thread. Whatever happens, `ended` is called once."""
        try:
            after = self._memory.mark()  # until then, earlier plans may still use its blocks
            thread = threading.Thread(
                target=lambda: ended(self._run(after)), name="kv-load", daemon=True
            )
            thread.start()
        except Exception as fault:  # the process may have no more threads
            self.evicted.abandon()
            ended(KVLoaded(id=self.id, sources=self._sources, seconds=0.0, error=_logged(fault)))
        else:
            self._thread = thread

    def cancel(self) -> None:
        self._cancelled = True

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self, after: Mark) -> KVLoaded:
        started, error = time.monotonic(), ""
        try:
            with self.evicted.running():
                after.wait()
                self._memory.read(list(self.evictions), list(self.evictions.values()))
            started = time.monotonic()
            self._fill()
        except (_Stopped, PeerFailed) as reason:
            error = str(reason)
        except Exception as fault:
            error = _logged(fault)
        seconds = time.monotonic() - started
        return KVLoaded(id=self.id, sources=self._sources, seconds=seconds, error=error)

    def _fill(self) -> None:
        directory, host, disk = self._store.directory, self._store.host, self._store.disk
        keys = [entry.key for entry in self.entries]
        in_pool = list(compress(range(len(keys)), directory.has(keys)))
        self._read_from(directory.read, Tier.DEVICE, in_pool)
        if host:
            self._copy_from_host(host)
        if disk is not None:
            self._read_from(disk.read, Tier.DISK, [i for i in self._missing() if keys[i] in disk])
        if self._order.peer and (missing := self._missing()):
            self._pull(self._order.peer[self._shard], missing)

    def _read_from(self, read: Read, tier: Tier, places: list[int]) -> None:
        if not places:
            return
        keys = [self.entries[place].key for place in places]
        scratch = new_scratch(self._shape)
        for batch in self._batches(places):
            buffers = lay_out(self._shape, keys[batch], scratch)
            found = read(keys[batch], buffers)
            self._write(list(compress(zip(places[batch], buffers, strict=True), found)), tier)

    def _copy_from_host(self, host: HostTier) -> None:
        """Straight from the slots. If one was reused meanwhile, its block holds rubbish."""
        places = [place for place in self._missing() if self.entries[place].key in host]
        for batch in self._batches(places):
            found = {i: kept for i in places[batch] if (kept := host.find(self.entries[i].key))}
            buffers = chain.from_iterable(map(host.buffers, found.values()))
            self._memory.write(_block_ids([self.entries[i] for i in found]), list(buffers))
            self._sources[[i for i in found if host.has(found[i])]] = self._store.host_tier

    def _pull(self, peer: str, places: list[int]) -> None:
        if not self._transport:
            raise PeerFailed(NO_TRANSPORT)
        self._check()
        keys = [self.entries[place].key for place in places]
        with closing(self._transport.pull(peer, keys, self._deadline - time.monotonic())) as pull:
            for arrived in pull:
                self._write([(places[index], buffer) for index, buffer in arrived], Tier.PEER)
                if not self._sources.all():
                    self._check()

    def _write(self, arrived: list[tuple[int, Bytes]], tier: Tier) -> None:
        if not arrived:
            return
        places = [place for place, _ in arrived]
        buffers = [block for _, buffer in arrived for block in self._shape.split(buffer)]
        self._memory.write(_block_ids([self.entries[place] for place in places]), buffers)
        self._sources[places] = tier

    def _missing(self) -> list[int]:
        return [place for place, source in enumerate(self._sources.tolist()) if not source]

    def _batches(self, places: list[int]) -> Iterator[slice]:
        for batch in batches(self._shape, [self.entries[place].key for place in places]):
            self._check()
            yield batch

    def _check(self) -> None:
        if self._cancelled:
            raise _Stopped("it was cancelled")
        if time.monotonic() >= self._deadline:
            raise _Stopped(f"it took more than its {self._order.seconds:.3g} s")


def _logged(fault: Exception) -> str:
    logger.error("A load of KV has failed, so the rest of it will be computed.", exc_info=fault)
    return f"{type(fault).__name__}: {fault}"


def _block_ids(entries: Sequence[Entry]) -> list[int]:
    return [block for entry in entries for block in entry.block_ids]
