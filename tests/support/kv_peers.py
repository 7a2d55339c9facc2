"""The real KV transport over a fake holder, in this process or, run as a module, in another.

python -m tests.support.kv_peers serve BLOCK_BYTES PORT
python -m tests.support.kv_peers pull BLOCK_BYTES ADDRESS PULLS
"""

import sys
import threading
import zlib
from contextlib import closing

import numpy as np

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from octavo_core.protocol.kv_transfer import Tier
from octavo_core.settings.peers import KVPortSettings, PeerSettings
from octavo_core.settings.service import ServiceSettings

TOKEN = "a token, with \N{SNOWMAN}"


def shape_of(block_bytes=64, snapshot_blocks=0):
    return Shape("tests", 2, block_bytes, snapshot_blocks)


def settings_of(port=None, silence_seconds=60.0, toward=(), **service):
    return PeerSettings(
        service=ServiceSettings(**{"internal_token": TOKEN, "heartbeat_timeout": 60} | service),
        port=KVPortSettings(**port or {}),
        toward=toward,
        silence_seconds=silence_seconds,
    )


def keys_of(count, group=0):
    return [Key(group, b"%d" % number) for number in range(count)]


def content(key, size):
    """It differs from key to key, and from place to place within one."""
    words = np.arange(-(-size // 4), dtype=np.uint32)
    words += zlib.crc32(repr(tuple(key)).encode())
    return words.view(np.uint8)[:size]


class FakeHolder:
    """It has every name that does not start with `lost`."""

    def __init__(self, shape):
        self.shape, self.entries_read, self.waits = shape, 0, []

    def holdings(self, names, wait_seconds=0.0):
        self.waits.append(wait_seconds)
        held = np.array([not name.startswith(b"lost") for name in names])
        return np.outer([Tier.DEVICE, Tier.HOST, Tier.DISK], held).astype(np.uint8).ravel()

    def read(self, keys, into):
        self.entries_read += len(keys)
        for key, buffer in zip(keys, into, strict=True):
            buffer[:] = content(key, len(buffer))
        return [not key.name.startswith(b"lost") for key in keys]


def checked(batches, keys, shape):
    """The places of the entries as they arrive, each compared with what it should hold."""
    with closing(batches):
        for batch in batches:
            for place, entry in batch:
                wanted = content(keys[place], shape.bytes_of(keys[place].group))
                assert np.array_equal(entry, wanted), f"entry {place} has changed"
                yield place


def main(job, block_bytes, where, pulls=0):
    shape = shape_of(int(block_bytes))
    if job == "serve":
        settings = settings_of({"kv_port": int(where)})
        transport = GrpcTransport(settings, shape)
        transport.serve(FakeHolder(shape))
    else:  # it takes one entry of each pull, and no more
        transport, keys = GrpcTransport(settings_of(), shape), keys_of(4096)
        begun = [checked(transport.pull(where, keys, 600), keys, shape) for _ in range(int(pulls))]
        for each in begun:
            next(each)
    print("ready", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
