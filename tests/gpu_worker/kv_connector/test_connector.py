"""One rank's loads and reports, under scripted plans."""

import random
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest

from gpu_worker.kv_connector import tier_reports
from gpu_worker.kv_connector.entries import Key
from octavo_core.protocol.kv_transfer import KVQuery, Tier
from tests.gpu_worker.kv_connector.scripted import SlowLink, read
from tests.support.kv_ranks import SHAPE, FakeTransport, Gate, chain, eventually, marker, name_of

NONE, DEVICE, HOST, DISK, PEER = Tier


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
