"""Starts a replica: in this process if it has one rank, and as child processes if it has more.

    node 0   start_engine --> MultiprocExecutor ---- a gRPC stream to each rank, on whichever node
                                           `-------- and one to each other node's launcher
    node k   follow       --> that launcher, which starts and ends the ranks of its machine

Plans, results and heartbeats travel on the streams. Tensors travel by torch.distributed.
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
from contextlib import ExitStack
from dataclasses import asdict, replace
from queue import Empty, Queue
from typing import Any

from gpu_worker.checkpoint.checkpoint import Checkpoint, open_checkpoint
from gpu_worker.distributed.sharding import check_layout
from gpu_worker.engine import Engine
from gpu_worker.lora.sources import locate_modules
from gpu_worker.multiproc.channel import HEARTBEAT_SECONDS, Channel, Deliver, loading_timeout
from gpu_worker.multiproc.executor import MultiprocExecutor
from gpu_worker.multiproc.members import REMINDER_SECONDS, Members
from gpu_worker.multiproc.node import Node, ReplicaBroken
from gpu_worker.multiproc.transport import Address, join
from octavo_core.errors import OctavoError, StartupError
from octavo_core.pb.ranks_pb2 import NodeHello, RankMessage
from octavo_core.protocol.version import PROTOCOL_VERSION
from octavo_core.runtime.rpc import join_address
from octavo_core.settings.flags import flag_name, variable_name
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

DEFAULT_PORT = 29500
# Flags on which the nodes of one replica may differ. Any other could unpair their collectives.
_LOCAL_FLAGS = {
    "allowed_lora_sources",
    "device",
    "download_dir",
    "gpu_memory_utilization",
    "kv_disk_path",
    "lora_modules",
    "master_addr",
    "master_port",
    "max_cpu_loras",
    "node_rank",
    "revision",
    "role",
    "served_model_alias",
    "served_model_name",
}
_NAME_SECONDS = 60  # a pod's own name takes a while to appear in DNS


def start_engine(
    model: str,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    service: ServiceSettings | None = None,
    leaving: Future[float] | None = None,
    peers: PeerSettings | None = None,
) -> Engine:
    """Load a model on node 0, and return once every rank is ready.

    `leaving` is given a number of seconds when another node asks for a drain within that time.
    With `peers`, it can exchange KV with other replicas.
    """
    if parallel.node_rank:
        raise StartupError(f"Node {parallel.node_rank} only follows; run it with `octavo worker`.")
    locate_modules(worker)  # a typo should not cost the time of a model's load
    if parallel.ranks == 1:
        # Imported late: an executor has no use for torch.
        from gpu_worker.distributed.group import Group
        from gpu_worker.startup.builder import load_engine

        group = Group(expert_parallel=parallel.enable_expert_parallel)
        return load_engine(model, worker, group, peers)
    checkpoint = _open(model, worker, parallel)
    worker = replace(worker, served_model_name=worker.served_model_name or model)
    service = _credentials(parallel, service)
    members = Members(parallel, _listen_address(parallel), service)
    try:
        if not ipaddress.ip_address(members.address[0]).is_loopback and parallel.nnodes > 1:
            _warn_if_exposed(members.address, service)
        members.local.start(
            *_fetched(checkpoint, worker), parallel, members.address, service, peers
        )
        members.gather(_config(checkpoint, worker, parallel), has_peers=peers is not None)
        return MultiprocExecutor(members, parallel, leaving or Future())
    except BaseException as error:
        known = isinstance(error, OctavoError)
        members.close(str(error) if known else "Node 0 stopped while the replica started.")
        if isinstance(error, ReplicaBroken):
            raise StartupError(str(error)) from None
        raise


def follow(
    model: str,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    service: ServiceSettings | None,
    ready: Callable[[], object],
    leaving: Future[float],
    peers: PeerSettings | None = None,
) -> None:
    """Run the ranks of a node other than 0. Returns when the replica closes; raises if it breaks.

    Give `leaving` a number of seconds to ask node 0 for a drain within that time.
    """
    checkpoint = _open(model, worker, parallel)
    service, node = _credentials(parallel, service), Node()
    inbox: Queue[RankMessage] = Queue()
    with ExitStack() as stack:
        executor, channel = _await_node_0(stack, parallel, service, lambda _, m: inbox.put(m))
        stack.callback(node.close)
        config = json.dumps(_config(checkpoint, worker, parallel))
        channel.send(RankMessage(node_hello=NodeHello(node=parallel.node_rank, config=config)))
        failure: type[OctavoError] = StartupError
        while not (message := _next_message(channel, inbox, node)).stop:
            if message.start_ranks:
                # This node's address towards node 0 is the one at which the fleet can reach it.
                own = replace(peers or PeerSettings(), toward=(join_address(*executor),))
                node.start(
                    *_fetched(checkpoint, worker),
                    parallel,
                    executor,
                    service,
                    own if message.has_peers else None,
                )
            elif message.ready:
                channel.timeout, failure = parallel.rank_timeout, ReplicaBroken
                logger.info("Node %d has joined its replica.", parallel.node_rank)
                leaving.add_done_callback(
                    lambda done: channel.send(RankMessage(drain_seconds=done.result()))
                )
                ready()
            else:
                raise failure(message.failed or f"Node 0 {message.lost}.")


def _next_message(channel: Channel, inbox: Queue[RankMessage], node: Node) -> RankMessage:
    while True:
        try:
            return inbox.get(timeout=HEARTBEAT_SECONDS)
        except Empty:
            # The executor cannot miss a rank that died before it joined.
            if dead_rank := node.dead_rank():
                channel.send(RankMessage(failed=dead_rank))


def _open(model: str, worker: WorkerSettings, parallel: ParallelSettings) -> Checkpoint:
    """Once for the node, so that its ranks neither download nor hash anything."""
    checkpoint = open_checkpoint(model, worker)
    if checkpoint.pooling and checkpoint.pooling.spec.whole_prompts:
        raise StartupError(
            f"{model} is an encoder, which runs on one rank, not {parallel.ranks}; start more "
            f"replicas in place of ranks."
        )
    sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    dp_size = parallel.data_parallel_attention_size
    check_layout(checkpoint.config, *sizes, parallel.enable_expert_parallel, dp_size)
    return checkpoint


def _fetched(checkpoint: Checkpoint, worker: WorkerSettings) -> tuple[str, WorkerSettings]:
    """A rank's model and settings, with folders in place of names on the hub."""
    return str(checkpoint.folder), replace(worker, tokenizer=str(checkpoint.tokenizer_folder))


def _config(
    checkpoint: Checkpoint, worker: WorkerSettings, parallel: ParallelSettings
) -> dict[str, Any]:
    """What nodes must agree on, as it looks after a trip through JSON."""
    flags = asdict(worker) | asdict(parallel)
    config: dict[str, Any] = {"the version of the internal protocol": PROTOCOL_VERSION}
    config |= {flag_name(name): value for name, value in flags.items() if name not in _LOCAL_FLAGS}
    config["whether there is a --kv-disk-path"] = bool(worker.kv_disk_path)
    config["the model's fingerprint"] = checkpoint.fingerprint[:16]
    return dict(json.loads(json.dumps(config)))


def _credentials(parallel: ParallelSettings, service: ServiceSettings | None) -> ServiceSettings:
    """The token and TLS of the replica's streams. `LLM` has no such flags, only the variables."""
    if parallel.nnodes == 1:
        return ServiceSettings(internal_token=secrets.token_urlsafe())
    if service is None:
        names = [
            f"internal_{end}" for end in ("token", "tls_cert", "tls_key", "tls_ca", "tls_name")
        ]
        given: dict[str, Any] = {name: os.environ.get(variable_name(name)) for name in names}
        service = ServiceSettings(**{name: value for name, value in given.items() if value})
    if service.internal_tls_cert is None:  # an authority alone is for dialling schedulers
        return ServiceSettings(internal_token=service.internal_token)
    if service.internal_tls_ca is None:
        raise StartupError("With --nnodes, --internal-tls-cert needs --internal-tls-ca too.")
    return service


def _warn_if_exposed(address: Address, service: ServiceSettings) -> None:
    if not service.internal_token:
        logger.warning(
            "Whoever reaches %s port %d can join as a rank and be sent prompts; "
            "give every node the same --internal-token.",
            *address,
        )
    if not service.internal_tls_cert:
        logger.warning("Prompts reach the other nodes unencrypted; see --internal-tls-cert.")


def _port(parallel: ParallelSettings) -> int:
    return parallel.master_port or (DEFAULT_PORT if parallel.nnodes > 1 else 0)


def _listen_address(parallel: ParallelSettings) -> Address:
    host, port = parallel.master_addr, _port(parallel)
    deadline = time.monotonic() + (_NAME_SECONDS if parallel.nnodes > 1 else 0)
    while True:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            with socket.create_server(address, family=family) as probe:  # gRPC would not say why
                return probe.getsockname()[0], port
        except OSError as error:
            if not isinstance(error, socket.gaierror) or time.monotonic() >= deadline:
                raise StartupError(
                    f"Node 0 cannot listen on {host} port {port} ({error.strerror}); "
                    f"--master-addr must be its own address and --master-port must be free."
                ) from None
        time.sleep(1)


def _await_node_0(
    stack: ExitStack, parallel: ParallelSettings, service: ServiceSettings, deliver: Deliver
) -> tuple[Address, Channel]:
    """Nodes start in any order, and node 0 may have a long download to finish first."""
    address = parallel.master_addr, _port(parallel)
    reminder, timeout = time.monotonic(), loading_timeout(parallel.rank_timeout)
    while True:
        try:
            with socket.create_connection(address, timeout=5) as probe:
                resolved = probe.getpeername()[:2]
            return resolved, stack.enter_context(join(resolved, service, deliver, timeout))
        except OSError as error:
            if time.monotonic() >= reminder:
                logger.info("Waiting for node 0 at %s port %d (%s).", *address, error)
                reminder += REMINDER_SECONDS
            time.sleep(0.5)
