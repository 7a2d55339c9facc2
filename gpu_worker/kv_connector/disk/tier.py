"""A rank's disk tier: KV that outlives the process, in a store of its own in a shared folder.

The disk is a hint like any tier. Whatever is wrong with it becomes a miss and a `fault`, and once a
second the tier looks whether it has passed. The tier also reads from one leftover of its layout:
that is how the new worker of a rolling restart finds what the old one kept.
"""

import errno
import hashlib
import logging
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from gpu_worker.kv_connector.disk.folder import (
    BLOCKS,
    HEADER_BYTES,
    INDEX,
    File,
    Folder,
    Header,
    Sighting,
)
from gpu_worker.kv_connector.disk.index import Stored, ident_of, key_of
from gpu_worker.kv_connector.disk.sharing import Neighbours, leftovers_like
from gpu_worker.kv_connector.disk.store import VERSION, Changed, OwnStore, Store, slot_bytes
from gpu_worker.kv_connector.disk.threads import DiskThreads, Task
from gpu_worker.kv_connector.entries import Bytes, Key, Shape
from octavo_core.errors import StartupError

logger = logging.getLogger(__name__)

MAX_BLOCKS = 2**24  # each takes about 200 bytes of memory
_FOLDER_BYTES = 2 * 4096
_OVERHEAD_BYTES = _FOLDER_BYTES + HEADER_BYTES
_READERS = 4
_START_SECONDS = 30.0
_LOG_AGAIN_SECONDS = 600.0
_HUNG = "the disk does not answer in time"
_FULL = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_Wanted = tuple[int, bytes, Store, Stored]  # a key's place in the call, and where to find it


class DiskTier:
    """Any thread may call it. Only `read`, `write` and `close` wait, for a few seconds at most."""

    def __init__(
        self,
        path: str,
        budget: int,
        shape: Shape,
        changed: Changed,
        tag: str | None = None,
        rank: int = 0,
    ) -> None:
        """A replica's ranks must find each other's data again: all but the first give its `tag`.

        `changed` hears of entries that enter or leave from now on, and with none of a new `fault`.
        """
        self.capacity = min((budget - _OVERHEAD_BYTES) // slot_bytes(shape), MAX_BLOCKS)
        if self.capacity < (least := max(1, shape.snapshot_blocks)):
            raise StartupError(
                f"--kv-disk-size leaves a rank {budget:,} bytes, and one entry of this model "
                f"needs {_OVERHEAD_BYTES + least * slot_bytes(shape):,}."
            )
        self._path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (it never raises)
        self._budget, self._shape = budget - _FOLDER_BYTES, shape
        self._listener: Changed | None = None
        kind = " ".join(map(str, (*shape, rank)))
        self._prefix = f"v{VERSION}-{hashlib.sha256(kind.encode()).hexdigest()[:12]}-"
        self.tag, self._chooses = tag or secrets.token_hex(4), tag is None
        self.damaged = 0
        self._own: OwnStore | None = None
        self._leftover: Store | None = None
        self._leftover_seen: Sighting | None = None
        self._error = self._told = ""
        self._logged: dict[str, float] = {}  # by fault
        self._lock = Lock()
        self._readers = DiskThreads("kv-disk-read", _READERS)
        self._writer = DiskThreads("kv-disk-write", 1, self._tick)
        self._start()
        self._listener = changed

    @property
    def used(self) -> int:
        return min(sum(store.used for store in self._stores()), self.capacity)

    @property
    def fault(self) -> str:
        return _HUNG if self._readers.hung() or self._writer.hung() else self._error

    def __contains__(self, key: Key) -> bool:
        ident, own, leftover = ident_of(key), self._own, self._leftover
        held = (own and ident in own) or (leftover and ident in leftover)
        return bool(held) and not (self._told == _HUNG and self._readers.hung())

    def entries(self, group: int) -> list[tuple[Key, int]]:
        chunks = (chunk for store in self._stores() for chunk in store.entries(group))
        return list({key: depth for chunk in chunks for key, depth in chunk}.items())

    def touch(self, keys: Sequence[Key]) -> None:
        """The last will stay longest."""
        if own := self._own:
            own.touch([ident_of(key) for key in keys])

    def forget(self, keys: Sequence[Key]) -> None:
        idents = [ident_of(key) for key in keys]
        if gone := [entry for store in self._stores() for entry in store.forget(idents)]:
            self._changed(gone)

    def read(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        """Fill a buffer for each key. It touches none after it returns."""
        stores, wanted = self._stores(), []
        for place, ident in enumerate(map(ident_of, keys)):
            for store in stores:
                if stored := store.find(ident):
                    wanted.append((place, ident, store, stored))
                    break
        found = [False] * len(keys)
        shares = [wanted[start::_READERS] for start in range(min(len(wanted), _READERS))]
        self._readers.run([partial(self._read, share, into, found) for share in shares])
        self._tell_fault()
        return found

    def write(self, entries: Sequence[tuple[Key, int, Bytes]]) -> None:
        """Keys, depths and bytes. The last will stay longest; one that it has is only touched."""
        self._writer.run([partial(self._write, entries)])
        self._tell_fault()

    def close(self) -> None:
        self._listener = None
        self._readers.close()
        self._writer.close(lambda _: self._let_go())

    def _stores(self) -> list[Store]:
        return [store for store in (self._own, self._leftover) if store]

    # The readers' threads.

    def _read(
        self, wanted: list[_Wanted], into: Sequence[Bytes], found: list[bool], task: Task
    ) -> None:
        # Not straight into the caller's buffers, which a hung read might fill much later.
        scratch = np.empty(max(len(into[place]) for place, *_ in wanted), np.uint8)
        with self._noting_errors():
            for _, _, store, stored in wanted:
                store.read_ahead(stored)
        for place, ident, store, stored in wanted:
            data, whole = scratch[: len(into[place])], False
            with self._noting_errors():
                whole = store.read(ident, stored, data)
            with task.lock:
                if task.abandoned:
                    return
                if whole:
                    into[place][:], found[place] = data, True
            if not whole and store.discard(ident, stored):
                self._count_damage(len(stored.slots) if store is self._own else 0)
                self._changed([(key_of(ident), stored.depth)])

    # The writer's thread.

    def _start(self) -> None:
        refusals: list[StartupError] = []

        def start(_: Task) -> None:
            with self._noting_errors():
                try:
                    self._open()
                except StartupError as error:
                    refusals.append(error)

        self._writer.run([start], _START_SECONDS)
        if refusals:
            self.close()
            raise refusals[0]
        self._tell_fault()

    def _tick(self, _: Task) -> None:
        with self._noting_errors():
            if self._own and not self._own.is_in_place():
                self._error = "its files have been removed"
                self._let_go()
            elif self._own:
                self._keep_up(self._own)
            else:
                self._open()
        self._tell_fault()

    def _open(self) -> None:
        folder = Folder(self._path)
        self.tag, index = self._take_store(folder)
        name = self._prefix + self.tag
        self._neighbours = Neighbours(name, self._budget, Header.of(index))
        self._own = own = OwnStore(folder, name, self._shape, index, self.capacity)
        self._chooses = False
        self._count_damage(own.damaged_at_start)
        self._announce(own)
        self._keep_up(own)
        if (short := (self.capacity - own.slots) * slot_bytes(self._shape) - folder.free()) > 0:
            logger.warning(
                "The disk of %s has %.3g GiB less free than --kv-disk-size lets this rank take, "
                "so KV may fill it.",
                self._path,
                short / 2**30,
            )

    def _take_store(self, folder: Folder) -> tuple[str, File]:
        leftovers = leftovers_like(self._prefix, folder.survey()) if self._chooses else []
        for tag in [*(each.name.removeprefix(self._prefix) for each in leftovers), self.tag]:
            index = folder.open(self._prefix + tag + INDEX, writes=True)
            for _ in range(5):  # another rank's survey holds the lock for a moment
                if index.try_lock():
                    return tag, index
                time.sleep(0.01)
        raise OSError(errno.EBUSY, "another process holds its files")

    def _keep_up(self, own: OwnStore) -> None:
        self._make_room(own, math.inf if self._error in _FULL else 0)
        own.keep_up(self._neighbours.header)
        if self._error:
            own.try_writing()
            self._error = ""

    def _make_room(self, own: OwnStore, growth: float) -> None:
        stores = own.folder.survey()
        self._neighbours.follow(stores)
        going = self._neighbours.in_the_way(stores, growth)
        staying = leftovers_like(self._prefix, [each for each in stores if each.name not in going])
        self._read_from(own.folder, staying[0] if staying else None)
        for name in going:
            own.folder.remove(name)

    def _read_from(self, folder: Folder, leftover: Sighting | None) -> None:
        if leftover == self._leftover_seen:
            return
        gone, self._leftover, self._leftover_seen = self._leftover, None, leftover
        if gone:
            self._announce(gone)
        if leftover:
            with suppress(FileNotFoundError):
                files = folder.open(leftover.name + INDEX), folder.open(leftover.name + BLOCKS)
                self._leftover = Store(leftover.name, self._shape, *files)
                self._announce(self._leftover)

    def _write(self, entries: Sequence[tuple[Key, int, Bytes]], task: Task) -> None:
        if own := self._own:
            with self._noting_errors():
                # On a full disk it goes on with the slots that it has.
                if growth := 0 if self._error else own.growth_for(entries):
                    self._make_room(own, growth * slot_bytes(self._shape))
                own.write(entries, growth, task, self._changed)

    def _let_go(self) -> None:
        own, stores = self._own, self._stores()
        self._own = self._leftover = self._leftover_seen = None
        if own:
            with suppress(OSError):
                own.close()
        for store in stores:
            self._announce(store)

    def _announce(self, store: Store) -> None:
        if self._listener:
            for chunk in store.entries():
                self._changed(chunk)

    # Any thread.

    def _changed(self, entries: list[tuple[Key, int]]) -> None:
        if listener := self._listener:
            listener(entries)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = error.strerror or str(error)
        except StartupError as error:
            self._error = str(error).removesuffix(".")

    def _count_damage(self, blocks: int) -> None:
        with self._lock:
            first, self.damaged = blocks and not self.damaged, self.damaged + blocks
        if first:
            logger.warning(
                "Damaged KV was found in %s. It is dropped, and computed again.", self._path
            )

    def _tell_fault(self) -> None:
        with self._lock:
            if (fault := self.fault) == self._told:
                return
            self._told, now = fault, time.monotonic()
            if is_news := now - self._logged.get(fault, -math.inf) > _LOG_AGAIN_SECONDS:
                self._logged[fault] = now
        if is_news and fault:
            logger.warning("The disk tier in %s costs misses for now: %s.", self._path, fault)
        elif is_news:
            logger.info("The disk tier in %s works again.", self._path)
        self._changed([])
