"""An adapter's name changes its meaning under real services. The workers' model is the fake."""

import shutil
import signal

import pytest

from octavo import Client, ModelNotFound, SamplingParams, Unavailable
from octavo_core.protocol.request import Sampling
from tests.support.fake_adapters import write_adapter
from tests.support.fake_engine import expected_output
from tests.support.scraping import metric
from tests.support.services import PATIENCE, Cluster, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(1000, 1040))
LONG = 1000  # steps of 5 ms, in which a test changes the name


def expected(digest, count):
    return expected_output(PROMPT, Sampling(max_tokens=count), adapter=digest)


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


class Fleet(Cluster):
    def start(self, **routing):
        self.the_scheduler = self.scheduler(scheduling_policy="priority")
        self.the_router = self.router(self.the_scheduler, **{"replica_timeout": PATIENCE} | routing)
        first = self.add_worker()
        self.the_router.ready()
        return first, Client(self.the_router.grpc_address, timeout=PATIENCE)

    def add_worker(self):
        lora = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1}
        lora["allowed_lora_sources"] = self.folder
        worker = self.fake_worker(self.the_scheduler, b"", step_seconds=0.005, **lora)
        worker.ready()
        return worker

    def load(self, client, name, weights, keep_files=False):
        digest = write_adapter(folder := self.folder / name, weights)
        client.load_lora_adapter(name, folder, load_inplace=True)
        if not keep_files:
            shutil.rmtree(folder)
        return digest


@pytest.fixture
def fleet():
    with Fleet() as fleet:
        yield fleet
        fleet.assert_no_traceback()


def begin(client, name):
    """Starts a long stream. Returns a function that gives its tokens and its receipt."""
    stream = client.generate_stream(PROMPT, greedy(LONG), model=name, priority=1)
    first = next(stream)

    def finish():
        deltas = [first, *stream]
        return [token for each in deltas for token in each.token_ids], deltas[-1].receipt

    return finish


def answer(client, name):
    return client.generate(PROMPT, greedy(4), model=name).outputs[0].token_ids


def replicas_of(client):
    return {each.name: each.replicas for each in client.models()}


def test_a_stream_keeps_its_weights_when_it_loses_its_name_its_files_its_slot_and_its_scheduler(
    fleet,
):
    _, client = fleet.start()
    old = fleet.load(client, "tune", "old")
    finish = begin(client, "tune")
    new = fleet.load(client, "tune", "new")
    assert answer(client, "tune") == expected(new, 4)  # it is more urgent, and takes the one slot
    assert metric(fleet.the_scheduler, "lora_slot_loads_total") >= 2
    fleet.the_scheduler.kill()
    fleet.the_scheduler.start()
    tokens, receipt = finish()
    assert tokens == expected(old, LONG)
    assert (receipt.preemptions, receipt.migrations) == (1, 1)
    assert answer(client, "tune") == expected(new, 4)


def test_a_stream_fails_over_to_a_replica_that_still_holds_its_unloaded_adapter(fleet):
    first, client = fleet.start()
    old = fleet.load(client, "tune", "old", keep_files=True)
    finish = begin(client, "tune")
    fleet.add_worker()
    wait_for(lambda: replicas_of(client)["tune"] == 2)
    client.unload_lora_adapter("tune")
    first.kill()
    tokens, receipt = finish()
    assert (tokens, receipt.migrations) == (expected(old, LONG), 1)


def test_a_stream_fails_rather_than_go_on_with_other_weights(fleet):
    first, client = fleet.start(replica_timeout=3)
    fleet.load(client, "tune", "old")
    finish = begin(client, "tune")
    new = fleet.load(client, "tune", "new", keep_files=True)
    fleet.add_worker()
    wait_for(lambda: replicas_of(client)["tune"] == 2)
    first.kill()
    with pytest.raises(Unavailable, match="tune"):
        finish()
    assert answer(client, "tune") == expected(new, 4)


def test_an_unloaded_adapter_does_not_come_back_with_a_replica_that_missed_it(fleet):
    stale, client = fleet.start()
    informed = fleet.add_worker()
    wait_for(lambda: replicas_of(client)["fake"] == 2)
    fleet.load(client, "tune", "weights", keep_files=True)
    stale.signal(signal.SIGSTOP)
    wait_for(lambda: replicas_of(client)["fake"] == 1)
    client.unload_lora_adapter("tune")
    fleet.the_router.kill()
    fleet.the_router.start()
    fleet.the_router.ready()
    informed.kill()  # so the unload has passed from this worker to a new router
    stale.signal(signal.SIGCONT)
    wait_for(lambda: "tune has been unloaded" in stale.log)
    with Client(fleet.the_router.grpc_address) as client, pytest.raises(ModelNotFound):
        answer(client, "tune")
