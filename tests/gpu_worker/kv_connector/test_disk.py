"""The disk tier, on real files. An entry's bytes follow from its key, so any mix-up shows."""

import errno
import fcntl
import hashlib
import os
import random
import resource
import shutil
import stat
import struct
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from xxhash import xxh3_128_digest

from gpu_worker.kv_connector.disk import DiskTier, sharing, threads
from gpu_worker.kv_connector.disk.folder import HEADER_BYTES, Folder
from gpu_worker.kv_connector.entries import Key, Shape
from octavo_core.errors import StartupError
from octavo_core.protocol.kv_transfer import STATE, Tier
from tests.support.kv_ranks import Rank, chain
from tests.support.services import wait_for

BLOCK = 4096
SHAPE = Shape("layout", groups=2, block_bytes=BLOCK, snapshot_blocks=3)
OTHER = SHAPE._replace(layout="another")
SLOW = "the disk does not answer in time"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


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


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(path, monkeypatch):
    monkeypatch.setattr(threads, "TICK_SECONDS", 0.02)
    started = []

    def start(blocks=16, shape=SHAPE, at=path, **more):
        heard = []
        started.append(DiskTier(str(at), room_for(blocks), shape, heard.extend, **more))
        started[-1].heard = heard
        return started[-1]

    yield start
    for each in started:
        each.close()


def left(start, some, *args, **more):
    """A tier that wrote these and stopped."""
    write(disk := start(*args, **more), some)
    disk.close()
    return disk


def test_blocks_and_snapshots_outlive_a_restart(start):
    some = [key(1), key(1, 1), key(1, STATE), Key(0, key(1).name + bytes(4))]
    assert left(start, some).heard == [(each, 2) for each in some]
    disk = start()
    assert found(disk, [key(2), *some, key(2, STATE)]) == some
    assert (disk.used, disk.capacity, disk.damaged, disk.fault) == (6, 16, 0, "")
    assert disk.entries(STATE) == [(key(1, STATE), 2)]
    assert disk.entries(0) == [(some[0], 2), (some[3], 2)]


@pytest.mark.parametrize("other", [{"shape": OTHER}, {"rank": 1}])
def test_another_layout_or_rank_finds_nothing(start, other):
    left(start, keys(4))
    assert found(start(**other), keys(4)) == []


def test_the_files_are_of_version_1(start, path):
    """Whoever changes their form must raise `VERSION`."""
    disk = left(start, [key(7, 1)])
    blocks, index = files(path)
    assert index.name == f"v1-6d33f04ba570-{disk.tag}.index"
    assert blocks.read_bytes() == bytes_of(key(7, 1)).tobytes()
    record = index.read_bytes()[8192:]
    *fields, _, stamp, checksum = struct.unpack("<hB25sIIIQ16s", record)
    assert fields == [1, 16, key(7).name + bytes(9), 0, 8]
    assert stamp > 0
    assert checksum == xxh3_128_digest(b"1 layout " + record[:28] + blocks.read_bytes())
    assert sum(struct.unpack("<16I", record)) % 2**32 == int.from_bytes(b"octa")


def test_another_versions_store_is_not_read_and_gives_way(start, path):
    left(start, keys(8))
    theirs = [each.rename(each.with_name("v2" + each.name[2:])) for each in files(path)]
    disk = start()
    assert found(disk, keys(8)) == []
    assert all(each.exists() for each in theirs)
    write(disk, keys(16))
    assert not any(each.exists() for each in theirs)


def test_the_order_of_eviction_outlives_a_restart(start):
    disk = start(8)
    write(disk, keys(7, -1, -1))  # a prefix, tail first
    disk.touch([key(6)])
    write(disk, [key(7)])
    disk.close()
    disk = start(8)
    write(disk, keys(10, 14))
    assert found(disk, keys(8)) == [key(0), key(1), key(6), key(7)]
    assert disk.heard[:4] == [(key(number), number + 1) for number in (5, 4, 3, 2)]


def test_a_prefix_longer_than_the_disk_keeps_its_head(start):
    write(disk := start(8), keys(19, -1, -1))
    assert found(disk, keys(20)) == keys(8)


def test_it_holds_what_a_list_in_order_of_use_would(start, path):
    disk, held, chance = start(70), [], random.Random(0)
    every = [key(number, group) for number in range(40) for group in (0, 1, STATE)]
    for turn in range(150):
        some = chance.sample(every, chance.randint(1, 9))
        if chance.random() < 0.3:
            disk.touch(some)
            some = [each for each in some if each in held]
        else:
            write(disk, some)
        held = [each for each in held if each not in some] + some
        while sum(SHAPE.blocks_of(each.group) for each in held) > 70:
            del held[0]
        if turn % 25 == 0:
            disk.close()
            disk = start(70)
        assert {each for each in every if each in disk} == set(held)
    assert set(found(disk, every)) == set(held)
    assert disk.damaged == 0
    assert size_of(path) <= room_for(70)


def test_a_read_during_evictions_is_right_or_a_miss(start):
    disk = start(4)
    writer = threading.Thread(target=lambda: [write(disk, [key(n % 9)]) for n in range(300)])
    writer.start()
    while writer.is_alive():
        found(disk, keys(9))
    assert disk.damaged == 0


def test_what_is_forgotten_stays_so(start):
    write(disk := start(), keys(3))
    disk.forget([key(1), key(9)])
    assert disk.heard[3:] == [(key(1), 2)]
    disk.close()
    assert found(start(), keys(3)) == [key(0), key(2)]


def test_a_lower_size_applies_at_once(start, path):
    left(start, keys(16))
    disk = start(4)
    assert size_of(path) <= room_for(4)
    assert (len(found(disk, keys(16))), disk.damaged) == (4, 0)


def test_a_lower_size_applies_to_every_rank_of_every_replica(start, path):
    def replicas(blocks):
        firsts = start(blocks), start(blocks)
        return [*firsts, *(start(blocks, rank=1, tag=each.tag) for each in firsts)]

    for disk in (before := replicas(16)):
        write(disk, keys(16))
    for disk in before:
        disk.close()
    assert [len(found(disk, keys(16))) for disk in replicas(4)] == [4] * 4
    assert size_of(path) <= 4 * room_for(4)


def test_a_size_that_the_disk_has_no_room_for_is_warned_of(start, monkeypatch, caplog):
    monkeypatch.setattr(Folder, "free", lambda _: 2**30)
    start(2**17)
    assert not warnings(caplog)
    start(2**19)
    assert "has 1.03 GiB less free than --kv-disk-size" in warnings(caplog)[0]


def test_a_size_that_holds_no_entry_is_refused(start):
    with pytest.raises(StartupError, match=r"--kv-disk-size leaves a rank 24,704 .* 28,864"):
        start(2)


# Damage.


def swap(file, first, second, size):
    data = file.read_bytes()
    overwrite(file, first, data[second : second + size])
    overwrite(file, second, data[first : first + size])


DAMAGE = {
    "changed": (lambda _, blocks: overwrite(blocks, BLOCK + 9, b"xy"), [0, 2, 3]),
    "cut": (lambda _, blocks: os.truncate(blocks, 3 * BLOCK - 1), [0, 1]),
    "swapped": (lambda _, blocks: swap(blocks, 0, 2 * BLOCK, BLOCK), [1, 3]),
    "emptied": (lambda _, blocks: os.truncate(blocks, 0), []),
}
DAMAGE_AT_REST = {
    "missing": (lambda _, blocks: blocks.unlink(), []),
    "record": (lambda index, _: overwrite(index, HEADER_BYTES + 64 + 47, b"\xff"), [0, 2, 3]),
    "records": (lambda index, _: swap(index, HEADER_BYTES, HEADER_BYTES + 64, 64), [2, 3]),
    "index": (lambda index, _: index.write_bytes(os.urandom(HEADER_BYTES + 4 * 64)), []),
    "header": (lambda index, _: overwrite(index, 0, b"[" * 5000), [0, 1, 2, 3]),
}


@pytest.mark.parametrize(
    ("name", "running"),
    [*((name, True) for name in DAMAGE), *((name, False) for name in DAMAGE | DAMAGE_AT_REST)],
)
def test_damage_is_a_miss_that_is_counted_and_removed(start, path, caplog, name, running):
    damage, numbers = (DAMAGE | DAMAGE_AT_REST)[name]
    write(disk := start(), keys(4))
    if not running:
        disk.close()
    damage(*files(path, "*.index"), *files(path, "*.blocks"))
    disk, whole = disk if running else start(), [key(number) for number in numbers]
    assert found(disk, keys(4)) == whole == [each for each in keys(4) if each in disk]
    assert (disk.damaged, disk.used, disk.fault) == (4 - len(whole), len(whole), "")
    assert len(warnings(caplog)) == (len(whole) < 4)
    write(disk, keys(4))
    disk.close()
    disk = start()
    assert (found(disk, keys(4)), disk.damaged) == (keys(4), 0)


def test_a_snapshot_with_one_damaged_block_is_a_miss(start, path):
    write(disk := start(), [key(1, STATE), key(2, STATE)])
    overwrite(*files(path, "*.blocks"), 2 * BLOCK, b"xy")
    assert found(disk, [key(1, STATE), key(2, STATE)]) == [key(2, STATE)]
    assert disk.used == 3


def test_another_layouts_files_under_our_name_are_misses(start, path, tmp_path):
    left(start, keys(4))
    left(start, keys(4), shape=OTHER, at=tmp_path / "other")
    for theirs, ours in zip(files(tmp_path / "other"), files(path), strict=True):
        shutil.copyfile(theirs, ours)
    assert found(start(), keys(4)) == []


def test_an_index_that_is_cut_in_use_is_written_again(start, path):
    write(disk := start(), keys(4))
    (index,) = files(path, "*.index")
    os.truncate(index, 10)
    wait_for(lambda: index.stat().st_size == HEADER_BYTES + 4 * 64)
    disk.close()
    assert found(start(), keys(4)) == keys(4)


@pytest.mark.parametrize(("size", "whole"), [(0, 0), (100, 0), (HEADER_BYTES + 2 * 64 + 9, 2)])
def test_an_index_that_is_cut_at_rest_keeps_its_whole_records(start, path, size, whole):
    left(start, keys(4))
    os.truncate(*files(path, "*.index"), size)
    disk = start()
    assert found(disk, keys(4)) == keys(whole)
    write(disk, keys(4))
    assert found(disk, keys(4)) == keys(4)


_KILLED = """
import os, signal, sys
from tests.gpu_worker.kv_connector.test_disk import *

for fatal in range(int(sys.argv[2])):
    if os.fork():
        os.wait()
        continue
    disk = DiskTier(f"{sys.argv[1]}/{fatal}", room_for(6), SHAPE, lambda _: None)
    write(disk, [key(0, STATE), key(1), key(2), key(3)])
    calls, pwrite = iter(range(99)), os.pwrite

    def dying(descriptor, data, offset):
        if next(calls) == fatal:
            pwrite(descriptor, data[: len(data) // 128 * 64], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return pwrite(descriptor, data, offset)

    os.pwrite = dying
    write(disk, [key(4), key(5, STATE)])
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_amid_any_write_leaves_only_whole_entries(start, tmp_path):
    subprocess.run([sys.executable, "-c", _KILLED, tmp_path, "7"], check=True)
    every = [key(0, STATE), *keys(1, 5), key(5, STATE)]
    for fatal in range(7):
        disk = start(6, at=tmp_path / str(fatal))
        held = [each for each in every if each in disk]
        assert (found(disk, every), disk.damaged) == (held, 0)
        assert {key(2), key(3)} <= set(held)
    assert held == every[2:]


# Faults.


@contextmanager
def files_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk_keeps_the_newest_that_fit_and_recovers(start, caplog):
    disk = start(1024)
    with files_at_most(512 * BLOCK + 100):
        for first in range(0, 600, 100):
            write(disk, keys(first, first + 100))
        write(disk, keys(600, 610))
        assert disk.fault == os.strerror(errno.EFBIG)
        assert found(disk, keys(610)) == keys(10, 512) + keys(600, 610)
    wait_for(lambda: not disk.fault)
    write(disk, keys(700, 710))
    assert (disk.used, disk.damaged, len(warnings(caplog))) == (522, 0, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_loses_its_leftovers(start, path, monkeypatch, code):
    left(start, keys(4), shape=OTHER)
    theirs, disk = files(path), start()
    monkeypatch.setattr(os, "pwrite", failing(code))
    write(disk, keys(2))
    wait_for(lambda: not any(each.exists() for each in theirs))


def test_a_disk_that_turns_read_only_is_still_read(start, monkeypatch, caplog):
    write(disk := start(), keys(4))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", failing(errno.EROFS))
        write(disk, keys(4, 6))
        assert (found(disk, keys(6)), disk.fault) == (keys(4), "Read-only file system")
    wait_for(lambda: not disk.fault)
    write(disk, keys(4, 6))
    disk.close()
    assert (found(start(), keys(6)), len(warnings(caplog))) == (keys(6), 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_at_start_is_used_once_it_can_be(start, monkeypatch, code):
    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", failing(code))
        write(disk := start(), keys(2))
        assert (found(disk, keys(2)), disk.fault) == ([], os.strerror(code))
    wait_for(lambda: not disk.fault)
    write(disk, keys(2))
    assert found(disk, keys(2)) == keys(2)


def test_a_folder_that_vanishes_is_made_again(start, path, caplog):
    write(disk := start(), keys(2))
    path.rename(path.with_name("gone"))
    wait_for(lambda: warnings(caplog) and not disk.fault)
    assert disk.heard == 2 * [(key(0), 1), (key(1), 2)]
    write(disk, keys(2, 4))
    disk.close()
    assert found(start(), keys(4)) == keys(2, 4)


@pytest.mark.parametrize("pattern", ["*.index", "*.blocks"])
def test_a_file_that_is_deleted_in_use_is_made_again(start, path, caplog, pattern):
    write(disk := start(), keys(2))
    files(path, pattern)[0].unlink()
    wait_for(lambda: warnings(caplog) and not disk.fault)
    write(disk, keys(2, 4))
    disk.close()
    assert found(start(), keys(4)) == keys(2, 4)


@contextmanager
def hanging(monkeypatch, call):
    answers, real = threading.Event(), getattr(os, call)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "PATIENCE_SECONDS", 0.1)
        patch.setattr(os, call, lambda *args: answers.wait() and real(*args))
        try:
            yield
        finally:
            answers.set()


def test_a_hung_read_is_a_miss_and_never_fills_its_buffer(start, monkeypatch, caplog):
    write(disk := start(), keys(2))
    buffer = np.zeros(BLOCK, np.uint8)
    with hanging(monkeypatch, "preadv"):
        assert disk.read([key(0)], [buffer]) == [False]
        assert (disk.fault, key(1) in disk) == (SLOW, False)
    wait_for(lambda: found(disk, keys(2)) == keys(2))
    assert (disk.fault, buffer.any(), len(warnings(caplog))) == ("", False, 1)


def test_a_hung_write_never_stores_what_its_buffer_holds_later(start, monkeypatch):
    disk, buffer = start(), bytes_of(key(0)).copy()
    with hanging(monkeypatch, "pwrite"):
        disk.write([(key(0), 1, buffer)])
        assert disk.fault == SLOW
        buffer[:] = bytes_of(key(1))
    wait_for(lambda: write(disk, [key(2)]) or key(2) in disk)
    assert (found(disk, keys(3)), disk.used) == ([key(2)], 1)


@pytest.mark.parametrize("call", ["preadv", "pwrite"])
def test_a_slow_disk_ends_a_call_with_what_it_has(start, monkeypatch, call):
    disk, real, some = start(256), getattr(os, call), keys(256)
    if call == "preadv":
        write(disk, some)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "PATIENCE_SECONDS", 0.2)
        patch.setattr(os, call, lambda *args: time.sleep(0.02) or real(*args))
        write(disk, some)
        assert len(found(disk, some)) < len(some)
    wait_for(lambda: write(disk, some) or found(disk, some) == some)
    assert disk.damaged == 0


def test_steps_and_loads_go_on_while_the_disk_hangs(path, monkeypatch):
    with closing(Rank(disk=(path, 64), buffer_blocks=4)) as rank:
        rank.pass_through(kept := chain("kept", range(2)))
        disk, host = rank.connector.store.disk, rank.connector.store.host
        wait_for(lambda: all(each.key in disk and each.key not in host for each in kept))
        with hanging(monkeypatch, "pwrite"), hanging(monkeypatch, "preadv"):
            rank.pass_through(*(chain(number, range(4)) for number in range(8)))
            assert rank.load(kept) == [Tier.NONE] * 2
            assert disk.fault == SLOW
        wait_for(lambda: rank.load(kept) == [Tier.DISK] * 2)


# The folder.


@pytest.mark.parametrize("umask", [0, 0o277])
def test_only_its_owner_can_read_it(start, tmp_path, umask):
    before = os.umask(umask)
    try:
        left(start, keys(2), at=tmp_path / "a/b")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o700, 0o600, 0o600]


def test_modes_that_were_loosened_are_mended(start, path):
    left(start, keys(2))
    path.chmod(0o755)
    for each in path.rglob("*"):
        each.chmod(0o777)
    start()
    assert not any(each.stat().st_mode & 0o077 for each in path.rglob("*"))


@pytest.mark.parametrize("given", ["~/my kv", "my kv", "./my kv/", "link", "link/../my kv"])
def test_every_spelling_of_a_path_is_the_same_folder(start, tmp_path, monkeypatch, given):
    left(start, keys(2), at=tmp_path / "my kv")
    (tmp_path / "link").symlink_to("my kv")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert found(start(at=given), keys(2)) == keys(2)


def private(path):
    path.mkdir(exist_ok=True)
    return path / f"octavo-kv-{os.geteuid()}"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_text("notes"), "Not a directory"),
        (lambda path: path.symlink_to("nowhere"), "No such file"),
        (lambda path: path.mkdir() or path.chmod(0o777), "lets any user swap"),
        (lambda path: private(path).symlink_to(path.parent), "not a folder of this user's"),
        pytest.param(
            lambda path: path.mkdir() or os.chown(path, 4321, -1), "another user", marks=as_root
        ),
        pytest.param(
            lambda path: private(path).mkdir() or os.chown(private(path), 4321, -1),
            "not a folder of this user's",
            marks=as_root,
        ),
    ],
)
def test_a_path_that_is_wrong_or_unsafe_is_refused(start, path, spoil, reason):
    spoil(path)
    with pytest.raises(StartupError, match=f"--kv-disk-path {path} .*{reason}"):
        start()


def test_files_that_are_not_its_own_are_left_alone(start, path, tmp_path):
    private(path).mkdir()
    path.chmod(0o1777)
    theirs = [path / "v1-0123456789ab-01234567.blocks", private(path) / "a.index", tmp_path / "b"]
    for each in theirs:
        each.write_bytes(bytes(room_for(16)))
    (private(path) / theirs[0].name).symlink_to(theirs[2])
    write(start(), keys(40))
    assert [each.read_bytes() for each in theirs] == 3 * [bytes(room_for(16))]
    assert stat.S_IMODE(path.stat().st_mode) == 0o1777


# Sharing.


def test_leftovers_stay_only_while_they_fit_in_the_bound(start, path):
    left(start, keys(8), 32, shape=OTHER)
    left(start, keys(8), 32)
    disk = start(32, shape=OTHER)
    assert found(disk, keys(8)) == keys(8)
    for number in range(40):
        write(disk, [key(number)])
        assert size_of(path) <= room_for(32)
    assert disk.used == 32


def test_a_leftover_above_a_lower_bound_goes_at_start(start, path):
    left(start, keys(16), shape=OTHER)
    start(4)
    assert size_of(path) <= room_for(4)


def nfs_flock(descriptor, kind):
    """As Linux does it over NFS: a lock on all bytes, which the file's mode must allow."""
    kinds = {fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_SH: fcntl.F_RDLCK}
    whole = struct.pack("hhqqi4x", kinds.get(kind & ~fcntl.LOCK_NB, fcntl.F_UNLCK), 0, 0, 0, 0)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole)


@pytest.mark.skipif(sys.platform != "linux", reason="such locks are Linux's")
def test_with_the_locks_of_nfs_a_leftover_gives_way_and_no_other(start, path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    left(start, keys(16), shape=OTHER)
    theirs, disk = files(path), start()
    write(disk, keys(16))
    assert (disk.fault, found(disk, keys(16))) == ("", keys(16))
    assert not any(each.exists() for each in theirs)
    ours = files(path)
    Folder(path).remove(ours[0].stem)
    assert files(path) == ours


def test_workers_that_share_a_path_each_find_a_store_again(start, path):
    first, second, third = start(8), start(8), start(8, shape=OTHER)
    for disk, some in (first, keys(20)), (second, keys(20, 40)), (third, keys(40, 60)):
        write(disk, some)
    assert size_of(path) <= 3 * room_for(8)
    for disk in first, second, third:
        disk.close()
    again = start(8), start(8), start(8, shape=OTHER)
    assert {disk.tag for disk in again} == {first.tag, second.tag, third.tag}
    assert {each for disk in again for each in found(disk, keys(60))} == {
        *keys(12, 20),
        *keys(32, 40),
        *keys(52, 60),
    }


def test_a_worker_that_stays_away_loses_its_store(start, path, monkeypatch):
    stays, leaves = start(8), start(8, shape=OTHER)
    write(leaves, keys(8))
    leaves.close()
    write(stays, keys(8))
    assert len(files(path)) == 4
    monkeypatch.setattr(sharing, "GRACE_SECONDS", 0.05)
    wait_for(lambda: len(files(path)) == 2)


def test_the_ranks_of_a_replica_take_stores_that_belong_together(start):
    replicas = [(first := start(), start(rank=1, tag=first.tag)) for _ in range(2)]
    for (first, second), sizes in zip(replicas, [(4, 2), (2, 4)], strict=True):
        write(first, keys(sizes[0]))
        write(second, keys(10 * sizes[0], 10 * sizes[0] + sizes[1]))
    for disk in [*replicas[0], *replicas[1]]:
        disk.close()
    second = start(rank=1, tag=start().tag)
    assert second.tag == replicas[0][0].tag
    assert found(second, keys(40, 42)) == keys(40, 42)


def test_the_new_worker_of_a_rolling_restart_reads_what_the_old_one_kept(start):
    old, new = start(), start()
    write(old, keys(4))
    old.close()
    wait_for(lambda: len(new.heard) == 4)
    assert (found(new, keys(4)), new.used) == (keys(4), 4)
    back = start()
    assert (back.tag, found(back, keys(4))) == (old.tag, keys(4))
    wait_for(lambda: key(0) not in new)
