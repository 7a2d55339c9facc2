"""A replica's names for adapters and how long it holds them, with fake adapters."""

import asyncio
from dataclasses import replace
from itertools import permutations
from threading import Event

import pytest

from gpu_worker.lora.store import HostStore
from gpu_worker.service import adapter_library
from gpu_worker.service.adapter_library import (
    KEEP_SECONDS,
    MAX_SPARE,
    MIN_KEEP_SECONDS,
    AdapterLibrary,
)
from octavo_core.errors import StartupError
from octavo_core.protocol.adapters import AdapterFault, AdapterSpec
from octavo_core.settings.worker import WorkerSettings
from tests.router.scripted import until
from tests.support.fake_adapters import BROKEN, FakeSlots, digest_of, write_adapter


class Replica:
    def __init__(self, folder):
        self.folder, self.slots, self.now = folder, FakeSlots(), 0.0
        settings = WorkerSettings(enable_lora=True, allowed_lora_sources=(str(folder),))
        self.library = AdapterLibrary(HostStore(self.slots, settings), lambda: self.now)

    def record(self, name, weights, version):
        path = self.folder / weights
        digest = write_adapter(path, weights)
        return AdapterSpec(name=name, path=str(path), digest=digest, version=version)

    def wait(self, seconds):
        self.library.expire()
        self.now += seconds
        self.library.expire()

    @property
    def served(self):
        return {each.name: each.digest for each in self.library.report("").specs if each.is_served}

    @property
    def held(self):
        return self.library.report("").held


@pytest.fixture
def replica(tmp_path):
    replica = Replica(tmp_path)
    yield replica
    replica.library.close()


async def test_records_in_any_order_and_any_number_of_times_end_the_same(replica):
    for turn, order in enumerate(permutations(range(3))):
        name = f"tune-{turn}"
        records = [replica.record(name, "old", 1), replica.record(name, "new", 2)]
        records.append(AdapterSpec(name=name, version=3))
        await asyncio.gather(*(replica.library.change([records[i]]) for i in order * 2))
    assert replica.served == {}
    await replica.library.change([replica.record("tune-0", "new", 4)])
    assert replica.served == {"tune-0": digest_of("new")}


async def test_other_files_than_the_records_are_not_served_until_they_are_right(replica):
    await replica.library.change([replica.record("tune", "old", 1)])
    record = replica.record("tune", "new", 2)
    write_adapter(record.path, "stale")
    await replica.library.change([record])
    [own] = replica.library.report("").specs
    assert replica.served == {} and "are not those that were loaded as tune" in own.error
    write_adapter(record.path, "new")
    await replica.library.change([record])
    assert replica.served == {"tune": record.digest}


async def test_a_record_cannot_name_a_place_that_is_not_allowed(replica, tmp_path_factory):
    digest = write_adapter(outside := tmp_path_factory.mktemp("outside"), "a")
    record = AdapterSpec(name="tune", path=str(outside), digest=digest, version=1)
    await replica.library.change([record])
    [own] = replica.library.report("").specs
    assert not replica.held and "--allowed-lora-sources" in own.error


async def test_a_slow_read_holds_up_no_unload_and_does_not_undo_it(replica, monkeypatch):
    began, go, read = Event(), Event(), replica.slots.read
    monkeypatch.setattr(replica.slots, "read", lambda at: (began.set(), go.wait(), read(at))[-1])
    slow = asyncio.create_task(replica.library.change([replica.record("tune", "a", 1)]))
    try:
        await until(began.is_set)
        await asyncio.wait_for(replica.library.change([AdapterSpec(name="tune", version=2)]), 60)
    finally:
        go.set()
    await slow
    assert replica.served == {}


async def test_a_replaced_adapter_is_held_while_it_is_used_and_a_while_longer(replica):
    old, new = replica.record("tune", "old", 1), replica.record("tune", "new", 2)
    await replica.library.read("tune", old.path)
    await replica.library.read("tune", old.path)
    await replica.library.change([old])
    replica.library.in_use = frozenset({old.digest})
    await replica.library.change([new])
    replica.wait(10 * KEEP_SECONDS)
    replica.library.in_use = frozenset()
    replica.wait(KEEP_SECONDS - 1)
    assert replica.held == {old.digest, new.digest}
    replica.wait(2)
    assert replica.held == {new.digest}
    await until(lambda: replica.slots.held.keys() == {new.digest})


async def test_frequent_replacements_leave_only_the_latest_few(replica):
    records = [replica.record("tune", f"step-{step}", 1 + step) for step in range(MAX_SPARE + 9)]
    for record in records:
        await replica.library.change([record])
        replica.now += 0.01
    replica.wait(MIN_KEEP_SECONDS - 1)
    assert len(replica.held) == len(records)
    replica.wait(2)
    assert replica.held == {each.digest for each in records[-1 - MAX_SPARE :]}


async def test_names_and_unloads_are_bounded(replica, monkeypatch):
    monkeypatch.setattr(adapter_library, "MAX_ADAPTERS", 2)
    monkeypatch.setattr("octavo_core.protocol.adapters.MAX_UNLOADED", 3)
    library, record = replica.library, replica.record("a", "weights", 1)
    await library.change([replace(record, name=name) for name in "abc"])
    assert replica.served.keys() == {"a", "b"}
    assert (await library.read("d", record.path)).fault is AdapterFault.LIMIT
    assert (await library.read("a", record.path)).spec == replace(record, version=0, rank=8)
    await library.change([AdapterSpec(name=str(version), version=version) for version in range(9)])
    assert {each.name for each in library.report("").specs} == set("abc678")


async def test_a_bad_adapter_among_the_flags_stops_the_start_by_name(replica):
    with pytest.raises(StartupError, match=r"^--lora-modules tune: .* that the fake can read"):
        await replica.library.start({"tune": replica.record("", BROKEN, 0).path})
