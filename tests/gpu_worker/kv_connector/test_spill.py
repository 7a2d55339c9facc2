"""What goes from host memory to the disk, and when."""

from octavo_core.protocol.kv_transfer import Tier
from tests.gpu_worker.kv_connector.scripted import SlowLink, on_disk
from tests.support.kv_ranks import chain, eventually

NONE, DEVICE, HOST, DISK, PEER = Tier


def test_the_older_half_of_the_host_tier_is_spilled_ahead_of_need(make_rank, tmp_path):
    rank = make_rank(host_blocks=8, disk=(tmp_path, 64))
    a, b, c = (chain(name, range(4)) for name in "abc")
    rank.pass_through(a, b)
    eventually(lambda: all(on_disk(rank, a)) and rank.connector.store.host._old)
    assert not any(on_disk(rank, b))
    rank.pass_through(c)
    expected = [DISK] * 4 + [HOST] * 8
    names = [entry.key.name for entry in a + b + c]
    eventually(lambda: rank.registered() == dict(zip(names, expected, strict=True)))
    assert rank.load(a) + rank.load(b) + rank.load(c) == expected


def test_a_disk_alone_is_written_through_a_buffer_and_forgets_what_is_spoiled(make_rank, tmp_path):
    rank, a = make_rank(disk=(tmp_path, 64), buffer_blocks=4), chain("a", range(4))
    rank.pass_through(a)
    eventually(lambda: not rank.connector.store.host.used)
    rank.step(spoiled=[a[3].key.name])
    assert rank.load(a) == [DISK] * 3 + [NONE]


def test_a_head_is_spilled_though_its_tail_found_no_room_to_stage(make_rank, tmp_path):
    rank, a = make_rank(memory=SlowLink, disk=(tmp_path, 64)), chain("a", range(5))
    eventually(lambda: rank.connector.store.host._lock._waiters)
    rank.pass_through(a)
    rank.memory.send()
    eventually(lambda: on_disk(rank, a) == [True] * 3 + [False] * 2)


def test_a_prefix_that_is_evicted_again_has_the_older_one_spilled(make_rank, tmp_path):
    rank = make_rank(host_blocks=8, disk=(tmp_path, 64))
    a, b = chain("a", range(4)), chain("b", range(4, 8))
    rank.pass_through(a)
    rank.step(compute=a)  # host memory keeps its copy, so the next eviction copies nothing
    rank.pass_through(b)
    eventually(lambda: rank.connector.store.host._lock._waiters)
    rank.step(evict=a[::-1])
    eventually(lambda: all(on_disk(rank, b)))


def test_what_is_spoiled_while_it_is_being_spilled_does_not_stay_on_disk(make_rank, tmp_path):
    rank, a = make_rank(disk=(tmp_path, 64)), chain("a", range(2))
    disk = rank.connector.store.disk
    write = disk.write
    disk.write = lambda entries: (rank.step(spoiled=[a[1].key.name]), write(entries))
    rank.pass_through(a)
    eventually(lambda: not rank.connector.store.host.used)
    assert on_disk(rank, a) == [True, False]


def test_leaving_saves_the_heads_of_recent_prefixes_for_the_next_start(make_rank, tmp_path):
    rank = make_rank(256, host_blocks=256, disk=(tmp_path, 100))
    room = rank.connector.disk_blocks
    old, recent = chain("a", range(room)), chain("b", range(room - 10))
    rank.pass_through(old)
    rank.step(compute=recent)
    rank.connector.leave(0.0, awaits_peers=False)
    assert not any(on_disk(rank, old + recent))
    rank.connector.leave(20.0, awaits_peers=False)
    rank.close()
    rank = make_rank(256, disk=(tmp_path, 100))
    assert rank.load(recent) == [DISK] * len(recent)
    assert rank.load(old) == [DISK] * 10 + [NONE] * (room - 10)
