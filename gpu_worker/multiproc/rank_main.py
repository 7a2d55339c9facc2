"""The process of one rank: join the executor, load a share of the model, then run its plans."""

import logging
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from queue import Queue
from threading import Event, Thread

from gpu_worker.multiproc.channel import HEARTBEAT_SECONDS, Channel
from gpu_worker.multiproc.node import Assignment
from gpu_worker.multiproc.transport import join
from octavo_core.errors import OctavoError, printable
from octavo_core.pb.ranks_pb2 import KVCall, LogRecord, RankHello, RankMessage
from octavo_core.protocol import codec

logger = logging.getLogger("gpu_worker.multiproc.rank_main")  # __name__ is __main__


def main() -> None:
    # systemd and Slurm signal every process of a job, and the worker needs its ranks to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assignment: Assignment = pickle.load(sys.stdin.buffer)
    Thread(target=_die_with, args=(assignment.parent,), name="parent", daemon=True).start()
    inbox: Queue[RankMessage] = Queue()
    kv_queries: Queue[KVCall] = Queue()

    def deliver(_: Channel, message: RankMessage) -> None:
        if message.lost:
            os._exit(0)  # the main thread may be in a collective that will never end
        if message.kv_call.HasField("query"):
            kv_queries.put(message.kv_call)
        else:
            inbox.put(message)

    with ExitStack() as stack:
        try:
            # No timeout: this rank's launcher watches the executor.
            channel = stack.enter_context(
                join(assignment.executor, assignment.service, deliver, timeout=None)
            )
        except OSError:
            sys.exit(1)  # an executor that has given up says why itself
        except OctavoError as error:
            sys.exit(f"Rank {assignment.rank}: {error}")
        logging.basicConfig(handlers=[_Forwarder(channel, assignment.rank)])
        logging.getLogger("gpu_worker").setLevel(assignment.log_level)
        try:
            _run(assignment, channel, inbox, kv_queries)
        except Exception as error:
            channel.send(RankMessage(failed=_describe(error, assignment.rank)))
        # To exit now would break the others' collectives, and their errors might arrive first.
        Event().wait()


def _describe(error: Exception, rank: int) -> str:
    if isinstance(error, OctavoError):
        return printable(str(error))
    time.sleep(HEARTBEAT_SECONDS)  # if a peer's death is the cause, this rank is ended meanwhile
    logger.exception("Failed.")
    return f"Rank {rank} failed ({type(error).__name__})."


def _run(
    assignment: Assignment, channel: Channel, inbox: Queue[RankMessage], kv_queries: Queue[KVCall]
) -> None:
    rank, parallel, host = assignment.rank, assignment.parallel, assignment.executor[0]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(assignment.executor)  # sends nothing, but picks the interface
        own_address = probe.getsockname()[0]
    listener = socket.create_server((host, 0), family=family) if rank == 0 else None
    port = listener.getsockname()[1] if listener else 0
    channel.send(RankMessage(rank_hello=RankHello(rank=rank, store_port=port)))

    # Imported late, so that the executor hears from this rank while torch loads.
    from gpu_worker.multiproc.rank_loop import RankLoop
    from gpu_worker.multiproc.rendezvous import join_group
    from gpu_worker.platform.device import choose_device, limit_threads
    from gpu_worker.selfcheck.faults import FaultNote
    from gpu_worker.startup.builder import load_runner

    device = choose_device(assignment.worker, rank % parallel.local_ranks)
    limit_threads(parallel.local_ranks)
    store = host, inbox.get().store_port
    group = join_group(rank, parallel, device, own_address, store, listener)
    worker = replace(assignment.worker, device=str(device))
    runner = load_runner(assignment.folder, worker, group, assignment.peers)
    if rank == 0:
        channel.send(RankMessage(tokenizer=runner.tokenizer_bundle))
    channel.send(RankMessage(replica=codec.encode_replica(runner.spec).SerializeToString()))
    with FaultNote(assignment.folder, device).watching(assignment.worker):
        RankLoop(runner, group, channel, kv_queries).serve(inbox)


def _die_with(parent: int) -> None:
    """The stream alone would not tell: a process that the parent forked can keep it open."""
    while os.getppid() == parent:
        time.sleep(HEARTBEAT_SECONDS)
    os._exit(1)


class _Forwarder(logging.Handler):
    """Sends records to the executor, so that a replica has one log in one format."""

    def __init__(self, channel: Channel, rank: int) -> None:
        super().__init__()
        self._channel, self._rank = channel, rank
        self.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if self._rank == 0 or record.levelno != logging.INFO:  # all would say much the same
            text = printable(self.format(record))
            entry = LogRecord(logger=record.name, level=record.levelno, text=text)
            self._channel.send(RankMessage(log=entry))


if __name__ == "__main__":
    main()
