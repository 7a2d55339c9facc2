"""Starts a replica: in this process if it has one rank, and as child processes if it has more.

    node 0   start_engine --> Leader ---- a line to each rank, on whichever node
                                `-------- a line to each other node's launcher
    node k   follow       --> that launcher, which starts and ends the ranks of its machine

Plans, results and beats travel on the lines. Tensors travel between ranks by torch.distributed.
"""

import ipaddress
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from queue import Empty, Queue
from typing import Any

from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.distributed.sharding import check_layout
from gpu_worker.engine import Engine
from gpu_worker.multiproc.auth import Door, knock
from gpu_worker.multiproc.channel import BEAT_SECONDS, Kind, Line, Message, loading_patience
from gpu_worker.multiproc.executor import MultiprocExecutor
from gpu_worker.multiproc.members import REMINDER_SECONDS, Members
from gpu_worker.multiproc.node import Node, ReplicaBroken
from octavo_core.errors import OctavoError, StartupError
from octavo_core.settings.flags import flag_name
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.worker import WorkerSettings

log = logging.getLogger(__name__)

DEFAULT_PORT = 29500
# Flags on which the nodes of one replica may differ. Any other could unpair their collectives.
_LOCAL_FLAGS = {
    "device",
    "gpu_memory_utilization",
    "master_addr",
    "master_port",
    "node_rank",
    "revision",
    "served_model_name",
}
_NAME_SECONDS = 60  # a pod's own name takes a while to appear in DNS


def start_engine(
    model: str,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    token: str | None = None,
    leaving: Future[float] | None = None,
) -> Engine:
    """Load a model on node 0, and return once every rank is ready.

    `leaving` is given a number of seconds when another node asks for a drain within that time.
    """
    if parallel.node_rank:
        raise StartupError(f"Node {parallel.node_rank} only follows; run it with `octavo worker`.")
    if parallel.ranks == 1:
        # Imported late: a leader has no use for torch.
        from gpu_worker.distributed.group import Group
        from gpu_worker.startup.builder import load_runner

        return load_runner(model, worker, Group(expert_parallel=parallel.enable_expert_parallel))
    checkpoint = _open(model, worker, parallel)
    worker = replace(worker, served_model_name=worker.served_model_name or model)
    token = _token(parallel, token)
    with closing(Door(_listen(parallel), token)) as door:
        if not token and not ipaddress.ip_address(door.address[0]).is_loopback:
            log.warning(
                "Whoever reaches %s port %d can join as a rank and be sent prompts; "
                "give every node the same --internal-token.",
                *door.address,
            )
        node = Node(str(checkpoint.folder), worker, parallel, door.address, token)
        roster = Members(parallel, node)
        try:
            roster.gather(door, _terms(checkpoint, worker, parallel))
            door.close()
            return MultiprocExecutor(roster, parallel, leaving or Future())
        except BaseException as error:
            known = isinstance(error, OctavoError)
            roster.dismiss(str(error) if known else "Node 0 stopped while the replica started.")
            if isinstance(error, ReplicaBroken):
                raise StartupError(str(error)) from None
            raise


def follow(
    model: str,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    token: str | None,
    ready: Callable[[], object],
    leaving: Future[float],
) -> None:
    """Run the ranks of a node other than 0. Returns when the leader closes; raises if it breaks.

    Give `leaving` a number of seconds to ask the leader for a drain within that time.
    """
    checkpoint = _open(model, worker, parallel)
    inbox: Queue[Message] = Queue()
    token = _token(parallel, token)
    peer = _dial(parallel, token)
    leader, node = peer.getpeername()[:2], None
    with ExitStack() as stack:
        line = Line(peer, inbox.put, loading_patience(parallel.rank_timeout))
        stack.callback(line.close)
        terms = _terms(checkpoint, worker, parallel)
        line.send_json(Kind.HELLO, {"node": parallel.node_rank, "terms": terms})
        failure: type[OctavoError] = StartupError
        while (message := _next_message(line, inbox, node)).kind is not Kind.STOP:
            if message.kind is Kind.START:
                node = Node(str(checkpoint.folder), worker, parallel, leader, token)
                stack.callback(node.close)
            elif message.kind is Kind.READY:
                line.patience, failure = parallel.rank_timeout, ReplicaBroken
                log.info("Node %d has joined its replica.", parallel.node_rank)
                leaving.add_done_callback(lambda done: line.send_json(Kind.DRAIN, done.result()))
                ready()
            elif message.kind is Kind.FAILED:
                raise failure(message.text())
            elif message.kind is Kind.LOST:
                raise failure(f"Node 0 {message.text()}.")


def _next_message(line: Line, inbox: Queue[Message], node: Node | None) -> Message:
    while True:
        try:
            return inbox.get(timeout=BEAT_SECONDS)
        except Empty:
            # The leader cannot miss a rank that died before it called.
            if node and (dead_rank := node.dead_rank()):
                line.send(Kind.FAILED, dead_rank.encode())


def _open(model: str, worker: WorkerSettings, parallel: ParallelSettings) -> Checkpoint:
    """Once for the node, so that its ranks neither download nor hash anything."""
    checkpoint = open_checkpoint(model, worker)
    sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    check_layout(checkpoint.config, *sizes, parallel.enable_expert_parallel)
    return checkpoint


def _terms(
    checkpoint: Checkpoint, worker: WorkerSettings, parallel: ParallelSettings
) -> dict[str, Any]:
    """What nodes must agree on, as it looks after a trip through JSON."""
    flags = asdict(worker) | asdict(parallel)
    terms = {flag_name(name): value for name, value in flags.items() if name not in _LOCAL_FLAGS}
    terms["the model's fingerprint"] = checkpoint.fingerprint[:16]
    return dict(json.loads(json.dumps(terms)))


def _token(parallel: ParallelSettings, given: str | None) -> str:
    """What the replica's members prove to each other. `LLM` has no flag, only the variable."""
    if parallel.nnodes == 1:
        return secrets.token_urlsafe()
    return given or os.environ.get("OCTAVO_INTERNAL_TOKEN", "")


def _port(parallel: ParallelSettings) -> int:
    return parallel.master_port or (DEFAULT_PORT if parallel.nnodes > 1 else 0)


def _listen(parallel: ParallelSettings) -> socket.socket:
    host, port = parallel.master_addr, _port(parallel)
    deadline = time.monotonic() + (_NAME_SECONDS if parallel.nnodes > 1 else 0)
    while True:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family)
        except OSError as error:
            if not isinstance(error, socket.gaierror) or time.monotonic() >= deadline:
                raise StartupError(
                    f"Node 0 cannot listen on {host} port {port} ({error.strerror}); "
                    f"--master-addr must be its own address and --master-port must be free."
                ) from None
        time.sleep(1)


def _dial(parallel: ParallelSettings, token: str) -> socket.socket:
    """Nodes start in any order, and node 0 may have a long download to finish first."""
    address = parallel.master_addr, _port(parallel)
    reminder = time.monotonic()
    while True:
        try:
            return knock(address, token, timeout=5)
        except OSError as error:
            if time.monotonic() >= reminder:
                log.info("Waiting for node 0 at %s port %d (%s).", *address, error)
                reminder += REMINDER_SECONDS
            time.sleep(0.5)
