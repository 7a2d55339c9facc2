"""The executor's store over three ranks' real ones, with fake adapters and no network."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from gpu_worker.lora.store import HostStore
from gpu_worker.multiproc.adapter_calls import AdapterCallServer, RankStores
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.protocol.plan import AdapterLoad
from octavo_core.settings.worker import WorkerSettings
from tests.support.fake_adapters import BROKEN, FakeSlots, write_adapter
from tests.support.services import PATIENCE, wait_for


class Rank(FakeSlots):
    """Also the executor's channel to it. Each has a folder of its own, as on another machine."""

    def __init__(self, folder, deliver):
        super().__init__()
        self.folder, self.called, self.answers = folder, Event(), True
        back = type("Channel", (), {"send": lambda _, message: deliver(self, message)})()
        self._server = AdapterCallServer(HostStore(self, WorkerSettings()), back)

    def read(self, folder):
        return super().read(self.folder)

    def send(self, message):
        self.called.set()
        if self.answers:
            self._server.start(message.adapter_call)


@pytest.fixture
def replica(tmp_path):
    ranks = [Rank(tmp_path / str(rank), lambda *item: stores.take(*item)) for rank in range(3)]
    stores = RankStores(dict(enumerate(ranks)))

    def read(*weights):
        for rank, own in zip(ranks, weights, strict=True):
            write_adapter(rank.folder, own)
        return stores.read(str(tmp_path), trusted=True)

    return stores, ranks, read


@pytest.mark.parametrize(
    ("odd", "words"), [("b", "Rank 2 and rank 0 have different files"), (BROKEN, "Rank 2: ")]
)
def test_a_rank_that_differs_fails_the_read_and_no_rank_keeps_it(replica, odd, words):
    stores, ranks, read = replica
    kept = read("kept", "kept", "kept").spec.digest
    reply = read("a", "a", odd)
    assert (reply.spec, reply.fault) == (None, AdapterFault.INVALID) and words in reply.error
    read("kept", "kept", odd)
    wait_for(lambda: all(rank.held.keys() == {kept} for rank in ranks))
    assert not stores.fetch(AdapterLoad(slot=0, digest=kept)).fault


def test_a_call_ends_when_a_rank_is_lost(replica):
    stores, ranks, read = replica
    ranks[1].answers = False
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read, "a", "a", "a")
        ranks[1].called.wait(PATIENCE)
        assert not stores.take(ranks[1], RankMessage(lost="has died")), "the executor must see it"
        assert reading.result().fault is AdapterFault.UNAVAILABLE
