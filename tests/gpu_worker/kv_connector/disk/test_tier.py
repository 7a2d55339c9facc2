"""What the disk tier keeps and evicts, on real files."""

import random
import struct
import threading

import pytest
from xxhash import xxh3_128_digest

from gpu_worker.kv_connector.disk.folder import Folder
from gpu_worker.kv_connector.entries import Key
from octavo_core.errors import StartupError
from octavo_core.protocol.kv_transfer import STATE
from tests.gpu_worker.kv_connector.disk.contents import (
    OTHER,
    SHAPE,
    bytes_of,
    files,
    found,
    key,
    keys,
    left,
    room_for,
    size_of,
    warnings,
    write,
)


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
