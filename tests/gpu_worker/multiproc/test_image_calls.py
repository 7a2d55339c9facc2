"""Images on a replica of several ranks: with fake channels, and with real processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from types import SimpleNamespace

import pytest

from gpu_worker.multiproc.image_calls import ImageCallServer, RankImages
from octavo_core.api.limits import MAX_IMAGE_BYTES
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.protocol.images import Expansion, ImageReply
from tests.support.driving import Driver
from tests.support.image_journeys import TALL, Chats, run
from tests.support.replicas import start
from tests.support.services import PATIENCE
from tests.support.vision_checkpoints import image_file, saved, write_vision_checkpoint

GOOD = ImageReply(expansion=Expansion(text="<image>", lengths=(1,)))


class FakeRank:
    """Also the executor's channel to it. With no reply, it never answers."""

    def __init__(self, reply, deliver):
        self.reply, self.called = reply, Event()
        back = SimpleNamespace(send=lambda message: deliver(self, message))
        self._server = ImageCallServer(SimpleNamespace(prepare=lambda file: reply), back)

    def send(self, message):
        self.called.set()
        if self.reply:
            self._server.start(message.image_call)


def replica(*replies):
    ranks = [FakeRank(reply, lambda *item: store.take(*item)) for reply in replies]
    store = RankImages(ranks)
    return store, ranks


def test_an_image_is_ready_only_if_every_tower_has_it():
    failure = ImageReply(error="is too much", unavailable=True)
    assert replica(GOOD, GOOD)[0].prepare(image_file(b"x")) == GOOD
    assert replica(GOOD, failure)[0].prepare(image_file(b"x")) == failure


def test_a_call_ends_when_a_rank_is_lost():
    store, ranks = replica(GOOD, None)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(store.prepare, image_file(b"x"))
        ranks[1].called.wait(PATIENCE)
        store.take(ranks[1], RankMessage(lost="has died"))
        assert reply.result(PATIENCE).unavailable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"tensor": 2}, "image 1 is damaged or cut short"),
        ({"tensor": 2, "stages": 2}, "image 1 has no finite embeddings"),
        ({"parallel": {"data_parallel_attention_size": 2}}, "image 1 is damaged or cut short"),
    ],
)
def test_all_ranks_agree_that_an_image_is_broken_and_serve_on(tmp_path, layout, reason):
    folder = write_vision_checkpoint(tmp_path, "qwen3_vl_moe")
    chats, cut = Chats(folder), image_file(saved(TALL)[:-40])
    with closing(start(folder, **layout, kernel_check="off")) as engine:
        largest = image_file(saved(TALL).ljust(MAX_IMAGE_BYTES, b"\0"))
        whole = engine.images.prepare(largest)
        assert whole.expansion.lengths == chats.one.images[0].lengths
        assert "is damaged" in engine.images.prepare(cut).error

        engine.images = SimpleNamespace(prepare=lambda file: whole)  # so that a step meets it
        span = replace(chats.one.images[0], digest=cut.digest)
        broken = replace(chats.one, images=(span,), files=(cut,))
        failed, answer = run(Driver(engine), broken, chats.two)
        assert reason in failed.error
        chats.two.check(answer)
