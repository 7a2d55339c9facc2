"""A disk that is full, read-only, gone, slow or hung."""

import errno
import os
import resource
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

from gpu_worker.kv_connector.disk import threads
from octavo_core.protocol.kv_transfer import Tier
from tests.gpu_worker.kv_connector.disk.contents import (
    BLOCK,
    OTHER,
    bytes_of,
    files,
    found,
    key,
    keys,
    left,
    warnings,
    write,
)
from tests.support.kv_ranks import Rank, chain
from tests.support.services import wait_for

SLOW = "the disk does not answer in time"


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
