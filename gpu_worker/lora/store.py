"""One rank's adapters between their files and their slots.

An adapter is read once, so nothing that later happens to its files changes it. The most recently
used stay in host memory. The others are written to temporary files that have no name, and are
fetched back when the scheduler gives them a slot. All of that happens beside the steps.
"""

import logging
import pickle
import tempfile
from collections import Counter
from pathlib import Path
from threading import Lock
from typing import IO, Generic, Protocol, TypeVar

from gpu_worker.lora.sources import SourceError, locate
from octavo_core.errors import StartupError, printable
from octavo_core.protocol.adapters import AdapterFault, AdapterReply, AdapterSpec
from octavo_core.protocol.plan import AdapterLoad
from octavo_core.runtime.open_files import allow_open_files
from octavo_core.settings.adapter_limits import MAX_HELD
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

_OTHER_FILES = 1024  # that the process may have open


class Shard(Protocol):
    @property
    def digest(self) -> str: ...

    @property
    def rank(self) -> int: ...


S = TypeVar("S", bound=Shard)


class Slots(Protocol[S]):
    """See `LoRASlots`."""

    held: dict[str, S]

    def read(self, folder: Path) -> S: ...

    def pinned(self, adapter: S) -> S: ...


class HostStore(Generic[S]):
    """The `AdapterStore` of one rank."""

    def __init__(self, slots: Slots[S], settings: WorkerSettings) -> None:
        self._slots, self._settings = slots, settings
        self._capacity = max(settings.max_cpu_loras, settings.max_loras)
        self._reads: Counter[str] = Counter()  # by digest, less the drops
        self._recent: dict[str, None] = {}  # those in memory, least recently used first
        self._files: dict[str, IO[bytes]] = {}
        self._for_slot: dict[int, str] = {}  # a plan may be about to load these
        self._lock = Lock()  # a step never takes it
        self._reading = Lock()  # so that memory holds one whole adapter at most

    def read(self, path: str, *, trusted: bool) -> AdapterReply:
        try:
            source = locate(path, self._settings, trusted=trusted)
            with self._reading:
                adapter = self._slots.read(source.folder)
                if failure := self._add(adapter):
                    return failure
        except StartupError as error:
            fault = error.fault if isinstance(error, SourceError) else AdapterFault.INVALID
            return AdapterReply(fault=fault, error=printable(str(error)))
        except Exception as error:  # it costs this load, and not the replica
            logger.exception("Cannot read the adapter at %r.", path)
            reason = f"Reading {path} failed ({type(error).__name__}); the worker's log has more."
            return AdapterReply(fault=AdapterFault.INVALID, error=printable(reason))
        spec = AdapterSpec(name="", path=source.path, digest=adapter.digest, rank=adapter.rank)
        return AdapterReply(spec=spec)

    def fetch(self, load: AdapterLoad) -> AdapterReply:
        digest = load.digest
        with self._lock:
            self._for_slot.pop(load.slot, None)
            self._forget_dropped()
            if digest not in self._reads:
                reason = "the replica no longer holds its adapter"
                return AdapterReply(fault=AdapterFault.NOT_FOUND, error=reason)
            try:
                if digest not in self._recent:
                    self._spill_down_to(self._capacity - 1)
                    (file := self._files[digest]).seek(0)
                    self._slots.held[digest] = self._slots.pinned(pickle.load(file))
            except (OSError, MemoryError, RuntimeError) as error:
                return _no_room(error)
            self._recent.pop(digest, None)
            self._recent[digest], self._for_slot[load.slot] = None, digest
        return AdapterReply()

    def drop(self, digest: str) -> None:
        with self._lock:
            self._reads -= Counter([digest])
            self._forget_dropped()

    def close(self) -> None:
        with self._lock:
            self._reads.clear()
            self._for_slot.clear()
            self._forget_dropped()

    def _add(self, adapter: S) -> AdapterReply | None:
        digest = adapter.digest
        with self._lock:
            if digest not in self._recent and digest not in self._files:
                try:
                    if self._spill_down_to(self._capacity - 1):
                        self._slots.held[digest], self._recent[digest] = adapter, None
                    else:
                        self._write(adapter)
                except OSError as error:
                    return _no_room(error)
            self._reads[digest] += 1
        return None

    def _spill_down_to(self, count: int) -> bool:
        """Returns whether it got there. It cannot spill those that are for slots."""
        for digest in [each for each in self._recent if each not in self._for_slot.values()]:
            if len(self._recent) <= count:
                break
            if digest not in self._files:
                self._write(self._slots.held[digest])
            del self._recent[digest], self._slots.held[digest]
        return len(self._recent) <= count

    def _write(self, adapter: S) -> None:
        allow_open_files(MAX_HELD + _OTHER_FILES)
        # No other process can open it, and it goes with this one.
        file = tempfile.TemporaryFile(prefix="octavo-adapter-")  # noqa: SIM115
        try:
            pickle.dump(adapter, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
        except OSError:
            file.raw.close()  # a buffered file would try its write again
            raise
        self._files[adapter.digest] = file

    def _forget_dropped(self) -> None:
        for digest in self._files.keys() - self._reads.keys():
            self._files.pop(digest).close()
        for digest in self._recent.keys() - self._reads.keys() - {*self._for_slot.values()}:
            del self._recent[digest], self._slots.held[digest]


def _no_room(error: Exception) -> AdapterReply:
    cause = getattr(error, "strerror", None) or type(error).__name__
    reason = (
        f"Adapters beyond --max-cpu-loras go to temporary files, and moving one failed ({cause}); "
        "check the worker's memory and the disk that TMPDIR names."
    )
    logger.error("%s", reason)
    return AdapterReply(fault=AdapterFault.LIMIT, error=reason)
