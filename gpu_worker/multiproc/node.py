"""The rank processes of one machine."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from octavo_core.errors import OctavoError
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings

_REAP_SECONDS = 5.0


class ReplicaBroken(OctavoError):
    """A rank or a node has failed, and the replica's other ranks have been ended."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What a rank's process is told at its start, through a pipe that only its parent holds."""

    rank: int
    folder: str
    worker: WorkerSettings
    parallel: ParallelSettings
    executor: tuple[str, int]
    service: ServiceSettings
    peers: PeerSettings | None
    parent: int
    log_level: int


class Node:
    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(
        self,
        folder: str,
        worker: WorkerSettings,
        parallel: ParallelSettings,
        executor: tuple[str, int],
        service: ServiceSettings,
        peers: PeerSettings | None,
    ) -> None:
        first = parallel.node_rank * parallel.local_ranks
        for rank in range(first, first + parallel.local_ranks):
            self._processes[rank] = _spawn(
                Assignment(
                    rank=rank,
                    folder=folder,
                    worker=worker,
                    parallel=parallel,
                    executor=executor,
                    service=service,
                    peers=peers,
                    parent=os.getpid(),
                    log_level=logging.getLogger("gpu_worker").getEffectiveLevel(),
                )
            )

    def dead_rank(self) -> str | None:
        """A sentence about a rank that has died. One whose stream ended exits with 0."""
        for rank, process in self._processes.items():
            if code := process.poll():
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                return f"Rank {rank} has died ({how})."
        return None

    def close(self) -> None:
        """Ranks hold nothing worth saving, and a frozen one would ignore a gentler signal."""
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):  # it can be stuck inside a GPU driver
                process.wait(_REAP_SECONDS)


def _spawn(assignment: Assignment) -> subprocess.Popen[bytes]:
    # A fresh interpreter, unlike multiprocessing's, never imports the user's script again. -P
    # keeps the working directory off its import path. In a process group of its own it does not
    # hear Ctrl-C, and if it is orphaned while stopped, the kernel hangs it up.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "gpu_worker.multiproc.rank_main", str(assignment.rank)],
        stdin=subprocess.PIPE,
        process_group=0,
    )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:  # `dead_rank` tells of an early death
        pickle.dump(assignment, process.stdin)
    return process
