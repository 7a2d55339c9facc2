"""Evictions to host memory, and slots that are reused while they are copied."""

import threading
import time
from unittest.mock import Mock

import psutil

from gpu_worker.kv_connector.entries import Entry, Key
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from octavo_core.protocol.kv_transfer import STATE, Tier
from octavo_core.settings.peers import PeerSettings
from tests.gpu_worker.kv_connector.scripted import SlowLink, on_disk, overtake_next_read, read
from tests.support.kv_ranks import SHAPE, Gate, chain, eventually, name_of

NONE, DEVICE, HOST, DISK, PEER = Tier


RECURRENT = SHAPE._replace(groups=2, snapshot_blocks=3)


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
