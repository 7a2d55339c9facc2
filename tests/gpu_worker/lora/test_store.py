"""One rank's host memory and temporary files, with fake adapters."""

import shutil
import tempfile

import pytest

from gpu_worker.lora.store import HostStore
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.protocol.plan import AdapterLoad
from octavo_core.settings.worker import WorkerSettings
from tests.support.fake_adapters import BROKEN, FakeSlots, digest_of, write_adapter


class Rank:
    def __init__(self, folder, **settings):
        self.slots, self._folder = FakeSlots(), folder
        self.store = HostStore(self.slots, WorkerSettings(enable_lora=True, **settings))

    def read(self, weights):
        write_adapter(self._folder, weights)
        reply = self.store.read(str(self._folder), trusted=True)
        shutil.rmtree(self._folder)
        return reply

    def fetch(self, slot, weights):
        return self.store.fetch(AdapterLoad(slot=slot, digest=digest_of(weights)))

    def holds(self, names):
        return self.slots.held.keys() == set(map(digest_of, names))


@pytest.fixture
def rank(tmp_path):
    rank = Rank(tmp_path / "adapter", max_loras=2, max_cpu_loras=1)
    yield rank
    rank.store.close()


def test_adapters_beyond_the_limit_leave_memory_and_come_back_without_their_files(rank):
    for name in "abcd":
        assert rank.read(name).spec.digest == digest_of(name)
    assert rank.holds("cd")
    assert not rank.fetch(0, "a").fault and rank.holds("da")
    assert not rank.fetch(1, "b").fault and rank.holds("ab")
    assert rank.slots.held[digest_of("a")].digest == digest_of("a")


def test_an_adapter_that_was_fetched_stays_until_its_slot_gets_another(rank):
    for slot, name in enumerate("ab"):
        rank.read(name)
        rank.fetch(slot, name)
    rank.read("c")
    rank.store.drop(digest_of("a"))
    assert rank.holds("ab")
    assert not rank.fetch(0, "c").fault and rank.holds("bc")
    assert rank.fetch(0, "a").fault is AdapterFault.NOT_FOUND


def test_each_read_needs_its_own_drop(rank):
    rank.read("a")
    rank.read("a")
    rank.store.drop(digest_of("a"))
    assert rank.holds("a")
    rank.store.drop(digest_of("a"))
    assert rank.holds("")


def test_a_bad_adapter_or_a_missing_disk_fails_that_load_alone(rank, monkeypatch, tmp_path):
    rank.read("a")
    rank.read("b")
    bad = rank.read(BROKEN)
    assert bad.fault is AdapterFault.INVALID and "that the fake can read" in bad.error
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    full = rank.read("c")
    assert full.fault is AdapterFault.LIMIT and "TMPDIR" in full.error
    monkeypatch.setattr(rank.slots, "read", lambda _: 1 / 0)
    assert "ZeroDivisionError" in rank.read("d").error
    assert rank.holds("ab") and not rank.fetch(0, "a").fault
