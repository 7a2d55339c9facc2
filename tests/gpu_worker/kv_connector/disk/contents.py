"""What tests put in a disk tier. An entry's bytes follow from its key, so any mix-up shows."""

import hashlib

import numpy as np

from gpu_worker.kv_connector.entries import Key, Shape

BLOCK = 4096
SHAPE = Shape("layout", groups=2, block_bytes=BLOCK, snapshot_blocks=3)
OTHER = SHAPE._replace(layout="another")


def room_for(blocks):
    return 16384 + blocks * (BLOCK + 64)


def key(number, group=0):
    return Key(group, number.to_bytes(16, "little"))  # it ends in zeros, as a name may


def keys(*span):
    return [key(number) for number in range(*span)]


def bytes_of(each):
    data = hashlib.shake_128(repr(each).encode()).digest(SHAPE.bytes_of(each.group))
    return np.frombuffer(data, np.uint8)


def write(disk, some):
    disk.write([(each, each.name[0] + 1, bytes_of(each)) for each in some])


def found(disk, some):
    """Those that can be read. Each must have its own bytes."""
    into = [np.zeros(SHAPE.bytes_of(each.group), np.uint8) for each in some]
    hits = [(k, b) for k, b, hit in zip(some, into, disk.read(some, into), strict=True) if hit]
    assert all(np.array_equal(buffer, bytes_of(each)) for each, buffer in hits)
    return [each for each, _ in hits]


def files(path, pattern="*"):
    return sorted(each for each in path.rglob(pattern) if each.is_file())


def size_of(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")])


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def left(start, some, *args, **more):
    """A tier that wrote these and stopped."""
    write(disk := start(*args, **more), some)
    disk.close()
    return disk
