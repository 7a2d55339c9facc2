"""A rank's `Transport` over gRPC: a server for its peers, and its own calls to theirs."""

import logging
import time
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc import address, frames, wire
from gpu_worker.kv_connector.grpc.links import Links
from gpu_worker.kv_connector.grpc.pull import Pull
from gpu_worker.kv_connector.grpc.server import PeerServer
from gpu_worker.kv_connector.transport import Holder
from gpu_worker.platform.heap import keep_freed_buffers
from octavo_core.errors import StartupError
from octavo_core.pb import kv_peer_pb2 as pb
from octavo_core.protocol.kv_transfer import Tier, Tiers
from octavo_core.runtime import rpc
from octavo_core.settings.peers import PeerSettings

logger = logging.getLogger(__name__)


class GrpcTransport:
    def __init__(self, settings: PeerSettings, shape: Shape, local_rank: int = 0) -> None:
        self._settings, self._shape, self._local_rank = settings, shape, local_rank
        self._links = Links(settings, shape)
        self._server: PeerServer | None = None
        keep_freed_buffers()

    def serve(self, holder: Holder) -> str | None:
        """What keeps it from serving is an error only with `--kv-serve on`, or a port in use."""
        settings, mode = self._settings, self._settings.port.kv_serve
        if mode == "off":
            return None
        port, strict = self._port(), mode == "on"
        try:
            address.check_safe(settings)
            host = address.advertised_host(settings)
            strict |= port != 0
            self._server = PeerServer(holder, self._shape, settings.service, port)
        except StartupError as error:
            if strict:
                raise
            logger.warning("Other workers cannot pull KV from this one. %s", error)
            return None
        found_at = rpc.join_address(host, self._server.port)
        logger.info("Serving KV to other workers at %s", found_at)
        if address.is_open(settings):
            logger.warning("Without --internal-token, whoever reaches %s can read KV", found_at)
        if address.needs_proxy(settings):
            logger.warning(
                "KV is served only at %s. Unless a proxy leads there from %s, widen --host",
                settings.service.host,
                found_at,
            )
        return found_at

    def ask(self, peer: str, names: Sequence[bytes], waits: bool) -> Tiers:
        tiers = np.zeros((self._shape.groups + 1, len(names)), np.uint8)
        with self._links.use(peer) as link:
            for start in range(0, len(names), wire.MAX_NAMES):
                part = slice(start, start + wire.MAX_NAMES)
                answer = link.ask(pb.Question(names=names[part], waits=waits and not start))
                found, columns = np.frombuffer(answer.tiers, np.uint8), tiers[:, part]
                if found.size != columns.size or found.max() > Tier.DISK:
                    raise frames.BadFrame("an answer that does not fit the question")
                columns[:] = found.reshape(columns.shape)
        return tiers.ravel()

    def pull(
        self, peer: str, keys: Sequence[Key], seconds: float
    ) -> Generator[frames.Batch, None, None]:
        """Entries come in the order of `keys`, and may be read-only."""
        deadline = time.monotonic() + min(seconds, wire.MAX_CALL_SECONDS)
        with self._links.use(peer) as link:
            for start in range(0, len(keys), wire.MAX_NAMES):
                part = keys[start : start + wire.MAX_NAMES]
                pull = Pull(link, self._shape, part, deadline - time.monotonic())
                with closing(pull.batches()) as batches:
                    for batch in batches:
                        yield [(start + place, entry) for place, entry in batch]

    def wait_until_quiet(self, quiet_seconds: float, most_seconds: float) -> None:
        if self._server:
            self._server.wait_until_quiet(quiet_seconds, most_seconds)

    def close(self) -> None:
        self._links.close()
        if self._server:
            self._server.close()

    def _port(self) -> int:
        if not (first := self._settings.port.kv_port):
            return 0
        if first + self._local_rank > 65535:
            raise StartupError(f"--kv-port {first} leaves no port for rank {self._local_rank}.")
        return first + self._local_rank
