"""What a rank knows and offers of its own pool, under scripted plans."""

import gc
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from octavo_core.protocol.kv_transfer import Tier
from tests.gpu_worker.kv_connector.scripted import read
from tests.support.kv_ranks import FakeTransport, Gate, chain

NONE, DEVICE, HOST, DISK, PEER = Tier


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
