"""The process of one rank: call the leader, load a share of the model, then run its plans."""

import logging
import os
import pickle
import signal
import socket
import sys
import time
from dataclasses import replace
from queue import Queue
from threading import Event, Thread

from gpu_worker.multiproc.auth import knock
from gpu_worker.multiproc.channel import BEAT_SECONDS, Kind, Line, Message
from gpu_worker.multiproc.node import Assignment
from octavo_core.errors import OctavoError
from octavo_core.protocol import codec

log = logging.getLogger("gpu_worker.multiproc.rank_main")  # __name__ is __main__


def main() -> None:
    # systemd and Slurm signal every process of a job, and the worker needs its ranks to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assignment: Assignment = pickle.load(sys.stdin.buffer)
    Thread(target=_die_with, args=(assignment.parent,), name="parent", daemon=True).start()
    inbox: Queue[Message] = Queue()

    def deliver(message: Message) -> None:
        if message.kind is Kind.LOST:
            os._exit(0)  # the main thread may be in a collective that will never end
        inbox.put(message)

    try:
        peer = knock(assignment.leader, assignment.token)
    except (OSError, OctavoError):
        sys.exit(1)  # a leader that has given up says why itself; any other is told of this death
    line = Line(peer, deliver, patience=None)  # its own launcher watches the leader
    logging.basicConfig(handlers=[_Forwarder(line, assignment.rank)])
    logging.getLogger("gpu_worker").setLevel(assignment.log_level)
    try:
        _run(assignment, line, inbox, peer.family)
    except OctavoError as error:
        line.send(Kind.FAILED, str(error).encode())
    except Exception as error:
        time.sleep(BEAT_SECONDS)  # if a peer's death is the cause, the leader ends this rank first
        log.exception("Failed.")
        line.send(Kind.FAILED, f"Rank {assignment.rank} failed ({type(error).__name__}).".encode())
    # To exit now would break the others' collectives, and their errors might be heard first.
    Event().wait()


def _run(
    assignment: Assignment, line: Line, inbox: Queue[Message], family: socket.AddressFamily
) -> None:
    rank, parallel = assignment.rank, assignment.parallel
    hello, meeting = {"rank": rank}, None
    if rank == 0:
        meeting = socket.create_server((assignment.leader[0], 0), family=family)
        hello["port"] = meeting.getsockname()[1]
    line.send_json(Kind.HELLO, hello)

    # Imported late, so that the leader hears from this rank while torch loads.
    from gpu_worker.multiproc.rank_loop import RankLoop
    from gpu_worker.multiproc.rendezvous import join_group
    from gpu_worker.platform.device import choose_device, limit_threads
    from gpu_worker.startup.builder import load_runner

    device = choose_device(assignment.worker, rank % parallel.local_ranks)
    limit_threads(parallel.local_ranks)
    address = assignment.leader[0], inbox.get().json()["port"]
    group = join_group(rank, parallel, device, line.own_address, address, meeting)
    runner = load_runner(assignment.folder, replace(assignment.worker, device=str(device)), group)
    if rank == 0:
        line.send(Kind.TOKENIZER, runner.tokenizer_bundle)
    line.send(Kind.READY, codec.encode_replica(runner.spec).SerializeToString())
    RankLoop(runner, group, line).serve(inbox)


def _die_with(parent: int) -> None:
    """The line alone would not tell: a process that the parent forked can keep it open."""
    while os.getppid() == parent:
        time.sleep(BEAT_SECONDS)
    os._exit(1)


class _Forwarder(logging.Handler):
    """Sends records to the leader, so that a replica has one log in one format."""

    def __init__(self, line: Line, rank: int) -> None:
        super().__init__()
        self._line, self._rank = line, rank
        self.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if self._rank == 0 or record.levelno != logging.INFO:  # all would say much the same
            self._line.send_json(Kind.LOG, [record.name, record.levelno, self.format(record)])


if __name__ == "__main__":
    main()
