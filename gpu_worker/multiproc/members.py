"""The executor's channels to every rank and to every other node's launcher."""

import json
import logging
import time
from collections.abc import Callable
from queue import Empty, Queue
from typing import Any

from gpu_worker.multiproc.channel import Channel, loading_timeout
from gpu_worker.multiproc.node import Node, ReplicaBroken
from gpu_worker.multiproc.transport import Address, JoinServer
from octavo_core.errors import StartupError
from octavo_core.pb.ranks_pb2 import NodeHello, RankHello, RankMessage
from octavo_core.protocol.version import PROTOCOL_VERSION
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.service import ServiceSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
REMINDER_SECONDS = 30.0
_WAITING = (
    "Waiting at %s port %d for nodes %s. They must speak version %d of the internal protocol; "
    "one of version 1 cannot join."
)


class Members:
    def __init__(
        self, parallel: ParallelSettings, address: Address, service: ServiceSettings
    ) -> None:
        self.ranks: dict[int, Channel] = {}
        self.nodes: dict[int, Channel] = {}
        self.local = Node()
        self._parallel = parallel
        self._inbox: Queue[tuple[Channel, RankMessage]] = Queue()
        self._names: dict[Channel, str] = {}  # of those that have said who they are
        self._store_port = 0
        # Each sees a message as it arrives, in its channel's thread, and may keep it for itself.
        self.intercepts: list[Callable[[Channel, RankMessage], bool]] = []
        timeout = loading_timeout(parallel.rank_timeout)
        self._server = JoinServer(address, service, self._deliver, timeout)
        self.address = self._server.address

    def gather(self, config: dict[str, Any], has_peers: bool) -> None:
        """Wait until all have joined, however long a node takes to start, and let them begin."""
        reminder = time.monotonic()
        while len(self.ranks) < self._parallel.ranks:
            if received := self.receive(_POLL_SECONDS):
                channel, message = received
                if message.HasField("node_hello"):
                    self._admit_node(channel, message.node_hello, config)
                    channel.send(RankMessage(start_ranks=True, has_peers=has_peers))
                elif message.HasField("rank_hello"):
                    self._admit_rank(channel, message.rank_hello)
            if dead_rank := self.local.dead_rank():
                raise ReplicaBroken(dead_rank)
            absent = sorted(set(range(1, self._parallel.nnodes)) - set(self.nodes))
            if absent and time.monotonic() >= reminder:
                logger.info(_WAITING, *self.address, absent, PROTOCOL_VERSION)
                reminder += REMINDER_SECONDS
        self._server.accepting = False
        for channel in self.ranks.values():
            channel.send(RankMessage(store_port=self._store_port))

    def declare_ready(self) -> None:
        for channel in self._names:
            channel.timeout = self._parallel.rank_timeout
        for channel in self.nodes.values():
            channel.send(RankMessage(ready=True))

    def receive(self, timeout: float | None) -> tuple[Channel, RankMessage] | None:
        """The next message that needs acting on. Raises once any member has failed."""
        while True:
            try:
                channel, message = self._inbox.get(timeout=timeout)
            except Empty:
                return None
            kind = message.WhichOneof("kind")
            if channel not in self._names:
                if self._server.accepting and kind in ("node_hello", "rank_hello"):
                    return channel, message
                channel.close()
            elif kind == "log":
                logging.getLogger(message.log.logger).log(message.log.level, "%s", message.log.text)
            elif kind == "failed":
                raise ReplicaBroken(message.failed)
            elif kind == "lost":
                lost = f"{self._names[channel]} {message.lost}."
                raise ReplicaBroken(self.local.dead_rank() or lost)
            else:
                return channel, message

    def close(self, failure: str | None = None) -> None:
        """End the replica. A rank exits when its stream ends; launchers kill those that don't."""
        for channel in self.nodes.values():
            channel.send(RankMessage(failed=failure) if failure else RankMessage(stop=True))
        self.local.close()
        for channel in self._names:
            channel.close()
        self._server.close()

    def _deliver(self, channel: Channel, message: RankMessage) -> None:
        if not any(take(channel, message) for take in self.intercepts):
            self._inbox.put((channel, message))

    def _admit_node(self, channel: Channel, hello: NodeHello, config: dict[str, Any]) -> None:
        if reason := self._disagreement(hello.node, config, json.loads(hello.config)):
            channel.send(RankMessage(failed=reason))
            channel.close()
            raise StartupError(reason)
        self.nodes[hello.node], self._names[channel] = channel, f"Node {hello.node}"

    def _admit_rank(self, channel: Channel, hello: RankHello) -> None:
        if hello.rank in self.ranks or hello.rank not in range(self._parallel.ranks):
            channel.close()
            return
        self.ranks[hello.rank], self._names[channel] = channel, f"Rank {hello.rank}"
        self._store_port = hello.store_port or self._store_port

    def _disagreement(self, node: int, ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
        if node in self.nodes:
            return f"Two nodes were started with --node-rank {node}."
        for name, value in ours.items():
            if theirs.get(name) != value:
                return (
                    f"Nodes must agree on {name}, but node 0 has {value!r} and node {node} has "
                    f"{theirs.get(name)!r}."
                )
        return None
