"""Gives a fake engine the real KV connector, with its tiers and its transport."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.kv_connector.disk import DiskTier
from gpu_worker.kv_connector.disk.store import slot_bytes
from gpu_worker.kv_connector.entries import Shape
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from octavo_core.protocol.kv_transfer import KVSpec
from octavo_core.settings.peers import PeerSettings

_SLICE_SECONDS = 0.02
_POLL_SECONDS = 0.004
_DISK_OVERHEAD_BYTES = 4 * 4096


@dataclass(frozen=True, kw_only=True)
class FakeKV:
    """`FakeEngine(spec, kv=FakeKV(...))`. Replicas that differ in `layout` share no KV.

    A fake's blocks are tiny. With `token_bytes`, its spec says that a token's KV is that large, and
    with `link_rate` too, its pulls take as long as those bytes would at so many a second.
    """

    host_blocks: int = 0
    disk_path: str | None = None
    disk_blocks: int = 4096
    peers: PeerSettings | None = None  # for the real transport
    transport: Callable | None = None  # makes one of a `Shape`, if there are no `peers`
    layout: str = ""
    token_bytes: int = 0
    link_rate: float = 0.0

    def connect(self, spec, pool):
        """The connector, and the spec with its `kv`."""
        groups = len(spec.kv_groups)
        layout = f"{spec.model.identity}/{groups}/{pool.block_bytes}/{self.layout}"
        shape = Shape(layout, groups, pool.block_bytes, spec.snapshot_blocks)
        block_bytes = self.token_bytes * spec.model.block_size // groups or pool.block_bytes
        make = partial(GrpcTransport, self.peers) if self.peers else self.transport
        transport = make(shape) if make else None
        if transport and self.link_rate:
            transport = FakeSlowLink(transport, shape, block_bytes / self.link_rate)
        budget = _DISK_OVERHEAD_BYTES + self.disk_blocks * slot_bytes(shape)
        connector = RankConnector(
            shape,
            pool,
            host_blocks=self.host_blocks,
            open_disk=partial(DiskTier, self.disk_path, budget, shape) if self.disk_path else None,
            buffer_blocks=2 * spec.num_blocks,
            transport=transport,
        )
        kv = KVSpec(
            layout=layout,
            block_bytes=block_bytes,
            addresses=(connector.address,) if connector.address else (),
            host_blocks=connector.host_blocks,
            disk_blocks=connector.disk_blocks,
        )
        return connector, replace(spec, kv=kv)


class FakeSlowLink:
    """A transport whose pulls share a link on which each block takes `block_seconds`.

    A pull is many short real ones, so a peer that dies or freezes half-way is missed half-way.
    """

    def __init__(self, transport, shape, block_seconds):
        self._transport, self._shape, self._block_seconds = transport, shape, block_seconds
        self._free_at, self._lock = 0.0, threading.Lock()

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def pull(self, peer, keys, seconds):
        deadline = time.monotonic() + seconds
        count = max(1, int(_SLICE_SECONDS / self._block_seconds))
        for first in range(0, len(keys), count):
            asked, arrived = time.monotonic(), []
            left = max(_POLL_SECONDS, deadline - asked)
            with closing(self._transport.pull(peer, keys[first : first + count], left)) as batches:
                for batch in batches:
                    arrived += [(first + place, buffer.copy()) for place, buffer in batch]
                    yield []
            blocks = sum(self._shape.blocks_of(keys[place].group) for place, _ in arrived)
            with self._lock:
                ends = self._free_at = max(self._free_at, asked) + blocks * self._block_seconds
            while (wait := ends - time.monotonic()) > 0:
                time.sleep(min(wait, _POLL_SECONDS))
                yield []
            yield arrived
