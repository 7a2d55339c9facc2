"""One rank's connector under scripted plans. Every block that arrives is checked by its marker."""

import gc
import random
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from gpu_worker.kv_connector import tier_reports
from gpu_worker.kv_connector.array_memory import ArrayMemory
from gpu_worker.kv_connector.entries import Entry, Key
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from gpu_worker.kv_connector.memory import PendingCopy
from octavo_core.protocol.kv_transfer import STATE, KVQuery, Tier
from octavo_core.settings.peers import PeerSettings
from tests.support.kv_ranks import (
    SHAPE,
    FakeTransport,
    Gate,
    Rank,
    chain,
    eventually,
    marker,
    name_of,
)

NONE, DEVICE, HOST, DISK, PEER = Tier
RECURRENT = SHAPE._replace(groups=2, snapshot_blocks=3)


@pytest.fixture
def make_rank():
    ranks = []
    yield lambda *args, **options: ranks.append(Rank(*args, **options)) or ranks[-1]
    for rank in ranks:
        rank.close()


def read(rank, entries):
    """As a peer does. Returns whether each was found, having checked those that were."""
    buffers = [np.empty(rank.shape.bytes_of(each.key.group), np.uint8) for each in entries]
    found = rank.connector.store.read([each.key for each in entries], buffers)
    for entry, buffer, whole in zip(entries, buffers, found, strict=True):
        assert not whole or np.array_equal(buffer, marker(entry.key, rank.shape))
    return found


def on_disk(rank, entries):
    return [entry.key in rank.connector.store.disk for entry in entries]


# ---- The directory ----


def test_an_entry_is_offered_only_once_its_plan_has_run(make_rank):
    rank, first, second = make_rank(), Gate(), Gate()
    rank.memory.mark = Mock(side_effect=[first, second])
    entries = chain("a", range(4))
    rank.step(compute=entries[:2])
    rank.step(compute=entries[2:])
    assert read(rank, entries) == [False] * 4
    first.open()
    assert rank.tiers(entries) == [DEVICE, DEVICE, NONE, NONE]
    second.open()
    assert read(rank, entries) == [True] * 4
    rank.step(drop=entries[3:], evict=entries[2:3])
    assert rank.tiers(entries) == [DEVICE, DEVICE, NONE, NONE]


def test_a_peer_that_waits_is_answered_when_the_first_block_is_there(make_rank):
    holder, entries = make_rank(), chain("a", range(2))
    asker = make_rank(transport=FakeTransport({"holder": holder}))
    threading.Timer(0.05, lambda: holder.step(compute=entries[:1])).start()
    assert asker.tiers(entries, peer="holder", waits=True) == [DEVICE, NONE]
    answer = asker.ask(entries, peer="another")
    assert (answer.error, answer.tiers.tolist()) == ("it is gone", [0] * 4)


@pytest.mark.parametrize("host_blocks", [0, 4])
def test_a_block_that_is_reused_while_it_is_read_is_not_given_out(make_rank, host_blocks):
    rank, old, new = make_rank(host_blocks=host_blocks), chain("a", [3]), chain("b", [3])
    rank.step(compute=old)
    copy = rank.memory.read

    def overtaken(block_ids, into):
        rank.memory.read = copy
        rank.step(evict=old, compute=new)
        copy(block_ids, into)

    rank.memory.read = overtaken
    assert read(rank, old) == [bool(host_blocks)]


def test_a_full_pool_leaves_the_garbage_collector_nothing_to_walk(make_rank):
    def tracked():
        gc.collect()
        return len(gc.get_objects())

    rank, before = make_rank(blocks=2000), tracked()
    rank.step(compute=chain("a", range(2000)))
    assert tracked() - before < 200
    assert all(read(rank, chain("a", range(2000))))


def test_the_inventory_begins_with_the_tail_of_what_was_used_least_recently(make_rank):
    rank, a, b = make_rank(), chain("a", [0, 1, 2]), chain("b", [3, 4])

    def admit(row, entries, **changes):
        ids = np.array([each.block_ids[0] for each in entries], np.int32)
        plan = {"new_requests": [SimpleNamespace(row=row)], "block_ids": ids}
        rank.step(plan=plan | {"block_rows": np.full_like(ids, row)}, **changes)

    admit(0, a, compute=a)
    admit(1, b, compute=b)
    admit(1, a[:2])
    assert rank.attach() == [a[2], b[1], b[0], a[1], a[0]]


# ---- The host tier ----


def test_evicted_blocks_come_back_and_a_full_tier_keeps_the_heads(make_rank):
    rank = make_rank(host_blocks=6)
    rank.pass_through(chain("a", range(4)), chain("b", range(4)))
    assert rank.load(chain("a", range(8, 12))) == [HOST, HOST, NONE, NONE]
    assert rank.load(chain("b", range(12, 16))) == [HOST] * 4
    rank.pass_through(chain("c", range(8)))
    assert rank.tiers(chain("c", range(8))) == [HOST] * 6 + [NONE] * 2


def test_the_tier_takes_memory_only_as_it_is_used(make_rank):
    before = psutil.Process().memory_info().rss
    rank = make_rank(host_blocks=2**30 // SHAPE.block_bytes)
    rank.pass_through(chain("a", range(16)))
    assert psutil.Process().memory_info().rss - before < 2**26


def test_a_prefix_that_was_asked_for_stays_and_one_that_is_back_in_the_pool_goes(make_rank):
    rank = make_rank(host_blocks=6)
    a, b, c, d, e = (chain(name, [2 * i, 2 * i + 1]) for i, name in enumerate("abcde"))
    rank.pass_through(a, b, c)
    rank.ask(a)
    rank.pass_through(d)
    assert read(rank, a + b + c) == [True, True, False, False, True, True]
    assert rank.load(d) == [HOST] * 2
    rank.step(cached=d)
    rank.pass_through(e)
    assert rank.tiers(a + c + d + e) == [HOST] * 4 + [DEVICE] * 2 + [HOST] * 2


def test_a_snapshot_takes_several_slots_and_groups_stay_apart(make_rank):
    rank = make_rank(shape=RECURRENT, host_blocks=7)
    state = Entry(Key(STATE, name_of("a", 2)), 2, [9, 4, 7])
    rank.pass_through([*chain("a", [0, 1]), *chain("a", [2], group=1), state])
    wanted = [*chain("a", [5, 6]), *chain("a", [7, 8], 1), state._replace(block_ids=[3, 1, 2])]
    assert rank.tiers(wanted) == rank.load(wanted) == [HOST, HOST, HOST, NONE, HOST]
    eventually(lambda: rank.registered() == {state.key.name: HOST})
    rank.attach()
    assert rank.reports[-1].usage.host_blocks == 6


def test_a_load_saves_what_it_overwrites_beside_the_steps(make_rank):
    rank, a, b = make_rank(host_blocks=8), chain("a", range(4)), chain("b", range(4))
    rank.pass_through(a)
    rank.step(compute=b)
    earlier_plans = Gate()
    rank.memory.mark, rank.memory.evict = lambda: earlier_plans, Mock()
    rank.start_load(a, evict=b[::-1])
    time.sleep(0.02)
    assert all(map(rank.holds, b))
    earlier_plans.open()
    assert rank.loaded().sources.tolist() == [HOST] * 4
    assert all(map(rank.holds, a))
    assert read(rank, b) == [True] * 4
    rank.memory.evict.assert_not_called()


def test_a_cancelled_load_still_saves_what_its_blocks_held(make_rank):
    rank, a, b = make_rank(host_blocks=8), chain("a", range(4)), chain("b", range(4))
    rank.pass_through(a)
    rank.step(compute=b)
    rank.memory.mark = Mock(return_value=(earlier_plans := Gate()))
    rank.step(cancelled_loads=[rank.start_load(a, evict=b[::-1])])
    earlier_plans.open()
    assert rank.loaded().error == "it was cancelled"
    rank.pool[:] = 0
    assert read(rank, b) == [True] * 4


def test_what_a_load_overwrites_does_not_push_out_what_it_is_to_read(make_rank):
    rank, a, b = make_rank(host_blocks=6), chain("a", range(4)), chain("b", range(4))
    rank.pass_through(a)
    rank.step(compute=b)
    assert rank.load(a, evict=b[::-1]) == [HOST] * 4
    assert read(rank, b) == [True, True, False, False]


class SlowLink(ArrayMemory):
    """A fake of a GPU's: it stages up to three blocks, and sends them when it is told to."""

    def __init__(self, pool):
        super().__init__(pool)
        self.staged = []

    def room_to_evict(self):
        return 3 - sum(len(blocks) for blocks, _, _ in self.staged)

    def evict(self, block_ids, into):
        self.staged.append((self._pool[block_ids], into, copy := PendingCopy()))
        return copy

    def send(self):
        for blocks, into, copy in self.staged:
            with copy.running():
                for block, buffer in zip(blocks, into, strict=True):
                    buffer[:] = block
        self.staged = []


def test_with_no_room_to_stage_the_tail_is_dropped_and_a_load_waits_for_the_rest(make_rank, caplog):
    rank = make_rank(memory=SlowLink, host_blocks=8)
    rank.pass_through(chain("a", range(5)), chain("b", range(5)))
    threading.Timer(0.02, rank.memory.send).start()
    assert rank.load(chain("a", range(5))) == [HOST] * 3 + [NONE] * 2
    assert rank.connector.store.host.used == 3
    assert caplog.text.count("evicts KV faster than it can be sent") == 1


def test_a_block_that_is_reused_on_its_way_to_the_host_keeps_each_name_apart(make_rank):
    rank, a, b = make_rank(memory=SlowLink, host_blocks=4), chain("a", [0, 1]), chain("b", [0, 1])
    rank.step(compute=a)
    rank.step(evict=a[::-1], compute=b)
    threading.Timer(0.02, rank.memory.send).start()
    assert read(rank, b + a) == [True] * 4


def overtake_next_read(rank, step):
    """`step` runs once the host tier has found its next entry, and before that is copied."""
    host = rank.connector.store.host

    steps, usual = [step], host.find

    def find(key):
        entry = usual(key)
        if steps:
            steps.pop()()
        return entry

    host.find = find


def test_a_slot_that_is_reused_on_its_way_to_the_disk_is_not_written(make_rank, tmp_path):
    rank = make_rank(host_blocks=1, disk=(tmp_path, 64))
    a, b = chain("a", [0]), chain("b", [1])
    rank.step(compute=a + b)
    evicted = Gate()
    overtake_next_read(rank, lambda: (evicted.wait(), rank.step(evict=b)))
    rank.step(evict=a)
    evicted.open()
    eventually(lambda: all(on_disk(rank, b)))
    assert on_disk(rank, a) == [False]
    assert read(rank, a + b) == [False, True]


def test_a_slot_that_is_reused_on_its_way_to_a_peer_is_not_sent(make_rank):
    holder = make_rank(host_blocks=2, transport=GrpcTransport(PeerSettings(), SHAPE))
    puller, a = make_rank(transport=GrpcTransport(PeerSettings(), SHAPE)), chain("a", [0, 1])
    holder.pass_through(a)
    overtake_next_read(holder, lambda: holder.pass_through(chain("b", [2])))
    assert puller.load(a[::-1], peer=holder.connector.address) == [NONE, PEER]
    assert not puller.pool[1].any()


def test_a_slot_is_not_reused_while_it_is_being_filled(make_rank):
    rank, a, b = make_rank(memory=SlowLink, host_blocks=1), chain("a", [0]), chain("b", [1])
    rank.pass_through(a, b)
    assert rank.tiers(a + b) == [HOST, NONE]
    rank.step(spoiled=[a[0].key.name])
    rank.pass_through(b)
    assert rank.tiers(a + b) == [NONE, NONE]
    rank.memory.send()
    rank.pass_through(b)
    rank.memory.send()
    assert read(rank, a + b) == [False, True]


def test_a_slot_that_is_reused_during_a_load_counts_as_a_miss(make_rank):
    rank, a = make_rank(host_blocks=2), chain("a", [0, 1])
    rank.pass_through(a)
    write = rank.memory.write

    def overtaken(block_ids, blocks):
        rank.pass_through(chain("b", [5]))
        write(block_ids, blocks)

    rank.memory.write = overtaken
    assert rank.load(a) == [HOST, NONE]


# ---- Loads ----


def test_a_load_takes_from_the_peer_only_what_its_own_tiers_lack(make_rank):
    peer = make_rank(host_blocks=4)
    rank = make_rank(host_blocks=4, transport=FakeTransport({"peer": peer}))
    entries = chain("a", range(5))
    peer.step(compute=entries[:4])
    peer.step(evict=entries[3:4])
    rank.pass_through(entries[:2])
    assert rank.load(entries, peer="peer") == [HOST, HOST, PEER, PEER, NONE]


def test_a_frozen_peer_delays_no_other_load_and_its_own_ends_in_time_or_when_cancelled(make_rank):
    rank, a = make_rank(host_blocks=4, transport=FakeTransport()), chain("a", [0, 1])
    rank.pass_through(a)
    frozen = rank.start_load(chain("a", [4, 5, 6]), peer="frozen")
    assert rank.load(a) == [HOST] * 2
    rank.start_load(chain("b", [7]), peer="frozen", seconds=0.02)
    assert rank.loaded().error == "it took more than its 0.02 s"
    rank.step(cancelled_loads=[frozen, 99])
    loaded = rank.loaded()
    assert (loaded.id, loaded.error) == (frozen, "it was cancelled")
    assert loaded.sources.tolist() == [HOST, HOST, NONE]


def test_no_step_waits_for_a_link_a_disk_a_peer_or_a_report(make_rank, tmp_path):
    """Each is stuck until the steps are over. A step that waited would time out its gate."""
    options = {"host_blocks": 8, "disk": (tmp_path, 64), "transport": FakeTransport()}
    rank, stuck, entered = make_rank(memory=SlowLink, **options), Gate(), set()

    def hang(what):
        entered.add(what)
        try:
            stuck.wait()
        finally:
            entered.add("released")

    rank.connector.store.disk.write = lambda _: hang("disk")
    rank.memory.write = lambda *_: hang("link")
    rank.connector.attach(lambda report: report.loaded and hang("report"))
    for prefix in "ab":
        rank.pass_through(chain(prefix, range(3)))
        rank.memory.send()
    rank.start_load(chain("b", [10]))
    rank.start_load(chain("missing", [11]))
    rank.start_load(chain("c", [12]), peer="frozen")
    eventually(lambda: len(entered) == 3)
    for i, prefix in enumerate("def"):
        rank.pass_through(chain(prefix, range(5)))
        rank.start_load(chain(prefix, [13 + i]), spoiled=[name_of("a", 1)])
    assert entered == {"disk", "link", "report"}
    rank.memory.send()
    stuck.open()


def test_with_no_thread_to_be_had_loads_and_queries_are_still_answered(make_rank, monkeypatch):
    rank, a, b = make_rank(host_blocks=4), chain("a", [0]), chain("b", [0])
    rank.pass_through(a)
    rank.step(compute=b)
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("no thread")))
    assert rank.load(a, evict=b) == [NONE]
    assert rank.ask(a, peer="any").error == "no thread"
    assert read(rank, a + b) == [True, False]


def test_a_new_scheduler_waits_out_the_old_loads_and_never_hears_of_them(make_rank):
    transport, asked, writing = FakeTransport(), Gate(), Gate()
    rank, a = make_rank(host_blocks=4, transport=transport), chain("a", [0])
    rank.pass_through(a)
    written = []
    rank.memory.write = lambda *_: (writing.open(), time.sleep(0.05), written.append(True))
    transport.ask = lambda *_: asked.wait() or np.zeros(2, np.uint8)
    rank.start_load(a)
    rank.connector.ask(KVQuery(id=0, attention_rank=0, names=[b"x"], peer=("slow",)))
    writing.wait()
    rank.attach()
    assert written
    asked.open()
    eventually(lambda: not any(each.name == "kv-query" for each in threading.enumerate()))
    assert not any(report.loaded or report.holdings for report in rank.reports)


@pytest.mark.parametrize("broken", ["evict", "read", "write", "mark"])
def test_a_fault_costs_a_miss_and_the_load_is_still_answered(make_rank, caplog, broken):
    rank, a, b = make_rank(host_blocks=8), chain("a", [0, 1]), chain("b", [0, 1, 2])
    rank.pass_through(a)
    rank.step(compute=b)
    setattr(rank.memory, broken, Mock(side_effect=RuntimeError("broken")))
    assert rank.load(a, evict=b[::-1]) == [HOST if broken == "evict" else NONE] * 2
    assert "broken" in caplog.text
    delattr(rank.memory, broken)
    rank.pool[:] = 0
    assert read(rank, b) == [broken in ("evict", "write")] * 2 + [broken in ("write", "mark")]
    assert rank.load(a) == [HOST] * 2


# ---- The disk, and reports ----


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


def test_each_scheduler_is_told_the_indexed_prefixes_in_bounded_reports(make_rank, monkeypatch):
    monkeypatch.setattr(tier_reports, "MAX_HASHES", 4)
    rank = make_rank(host_blocks=16)
    with_next_token = [
        each._replace(key=Key(0, each.key.name + b"next")) for each in chain("a", range(13))
    ]
    rank.pass_through(with_next_token)
    rank.attach()
    assert rank.registered() == {name_of("a", depth): HOST for depth in (*range(1, 9), 10, 12)}
    assert max(len(each.hashes) for report in rank.reports for each in report.changes) == 4
    assert rank.reports[-1].usage.host_blocks == 13


def test_padding_reaches_neither_a_peer_nor_the_disk(make_rank, tmp_path):
    rank, [entry] = make_rank(disk=(tmp_path, 64), padding={0: [slice(100, 4096)]}), chain("a", [0])
    store, buffers = rank.connector.store, np.ones((2, 4096), np.uint8)
    rank.step(compute=[entry])
    assert store.read([entry.key], buffers[:1]) == [True]
    rank.connector.leave(20.0, awaits_peers=False)
    assert store.disk.read([entry.key], buffers[1:]) == [True]
    assert (buffers[:, :100] == marker(entry.key)[:100]).all()
    assert not buffers[:, 100:].any()


@pytest.mark.parametrize("seconds", [0.3, pytest.param(5, marks=pytest.mark.slow)])
def test_under_churn_no_reader_gets_another_prefix(make_rank, tmp_path, seconds):
    """Twelve prefixes fight for two places in the pool and three in host memory."""
    shape = SHAPE._replace(block_bytes=2**17)  # so that threads switch amid a copy
    rank = make_rank(6, shape, host_blocks=9, disk=(tmp_path, 64))
    ends, found, faults = time.monotonic() + seconds, [], []

    def peer(rng):
        try:
            while time.monotonic() < ends or not any(found):
                found.extend(read(rank, chain(rng.randrange(12), range(3))))
        except Exception as fault:
            faults.append(fault)

    peers = [threading.Thread(target=peer, args=[random.Random(i)], daemon=True) for i in range(3)]
    for each in peers:
        each.start()
    rng, held, sources = random.Random(7), [[], []], set()
    while time.monotonic() < ends or not {HOST, DISK} <= sources:
        assert time.monotonic() < ends + 20
        place = rng.randrange(2)
        entries = chain(f"{place + 2 * rng.randrange(6)}", range(3 * place, 3 * place + 3))
        if rng.random() < 0.5:
            rank.step(evict=held[place][::-1], compute=entries)
        else:
            sources.update(rank.load(entries, evict=held[place][::-1]))
            rank.step(compute=entries)
        held[place] = entries
    for each in peers:
        each.join()
    assert not faults
