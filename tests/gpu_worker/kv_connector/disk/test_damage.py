"""Files that are changed, cut or left half written cost only misses."""

import os
import shutil
import subprocess
import sys

import pytest

from gpu_worker.kv_connector.disk.folder import HEADER_BYTES
from octavo_core.protocol.kv_transfer import STATE
from tests.gpu_worker.kv_connector.disk.contents import (
    BLOCK,
    OTHER,
    files,
    found,
    key,
    keys,
    left,
    warnings,
    write,
)
from tests.support.services import wait_for


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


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
from gpu_worker.kv_connector.disk import DiskTier
from octavo_core.protocol.kv_transfer import STATE
from tests.gpu_worker.kv_connector.disk.contents import SHAPE, key, room_for, write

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
