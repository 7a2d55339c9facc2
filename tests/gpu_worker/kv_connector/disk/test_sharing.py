"""Several workers on one path, and the stores that they leave."""

import fcntl
import struct
import sys

import pytest

from gpu_worker.kv_connector.disk import sharing
from gpu_worker.kv_connector.disk.folder import Folder
from tests.gpu_worker.kv_connector.disk.contents import (
    OTHER,
    files,
    found,
    key,
    keys,
    left,
    room_for,
    size_of,
    write,
)
from tests.support.services import wait_for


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
