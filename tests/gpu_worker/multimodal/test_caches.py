"""The store of pixels and the encoder cache, over a fake processor and a fake tower."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.multimodal.encoder import ImageEncoder
from gpu_worker.multimodal.encoder_cache import EncoderCache
from gpu_worker.multimodal.pixels import BrokenImage, Pixels
from gpu_worker.multimodal.store import PixelStore
from octavo_core.protocol.images import EncoderChanges, Expansion, ImageFile, ImagePiece

FAULTS = {b"broken": BrokenImage("is empty"), b"huge": MemoryError(), b"odd": KeyError("rows")}


class Fakes:
    """An image has a piece of two rows for each byte, and the tower multiplies it by 300."""

    def __init__(self, capacity=1000):
        self.decoded, self.batches = [], []
        self.store = PixelStore(self.process, capacity)
        encoder = ImageEncoder(self.store.pixels, self.tower)
        self.cache = EncoderCache(encoder, Group.single(), torch.empty)

    def process(self, data):
        self.decoded.append(data)
        if data in FAULTS:
            raise FAULTS[data]
        pieces = tuple({"x": torch.full((2, 1), float(byte))} for byte in data)  # 8 bytes each
        return Pixels(Expansion(text="", lengths=(2,) * len(data)), pieces)

    def tower(self, pieces):
        self.batches.append(len(pieces))
        rows = torch.cat([piece["x"] for piece in pieces])
        if (rows == 0).any():
            raise torch.OutOfMemoryError
        return rows.half() * 300

    def encode(self, *pieces, added=(), released=()):
        named = tuple(ImagePiece(digest=data, index=index) for data, index in pieces)
        files = tuple(map(file, added))
        self.cache.apply(EncoderChanges(released=released, added=files, encoded=named))


def file(data):
    return ImageFile(digest=data, data=data)


def test_the_least_recently_used_pixels_make_room():
    fakes = Fakes(capacity=16)
    for data in b"a", b"b", b"a", b"c", b"too large", b"a", b"c", b"b":
        assert fakes.store.prepare(file(data)).expansion.lengths == (2,) * len(data)
    assert fakes.decoded == [b"a", b"b", b"c", b"too large", b"b"]


@pytest.mark.parametrize("data", [b"a", b"broken"])
def test_callers_at_once_share_one_decoding(data):
    fakes, begun, go = Fakes(), threading.Semaphore(0), threading.Event()

    def slow(data):
        begun.release()
        go.wait(10)
        return fakes.process(data)

    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(PixelStore(slow, 0).prepare, [file(data)] * 2)
        assert begun.acquire(timeout=10)
        assert not begun.acquire(timeout=0.1)
        go.set()
        first, second = replies
    assert first == second


def test_a_reply_says_whose_fault_it_is():
    replies = [Fakes().store.prepare(file(data)) for data in FAULTS]
    assert [(reply.error, reply.unavailable) for reply in replies] == [
        ("is empty", False),
        ("could not be decoded, as the worker is out of memory", True),
        ("could not be processed (KeyError)", False),
    ]


def test_a_steps_pieces_are_encoded_together_and_an_image_is_decoded_once():
    fakes = Fakes(capacity=0)
    fakes.encode((b"\1\2\3", 0), added=[b"\1\2\3"])
    fakes.encode((b"\1\2\3", 1), (b"\4", 0), (b"\1\2\3", 2), added=[b"\4"])
    assert (fakes.batches, fakes.decoded) == ([1, 3], [b"\1\2\3", b"\4"])
    pieces = [fakes.cache.piece(b"\1\2\3", index) for index in range(3)]
    assert torch.cat([*pieces, fakes.cache.piece(b"\4", 0)])[::2, 0].tolist() == [
        300,
        600,
        900,
        1200,
    ]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"broken", "is empty"),
        (b"\0", "too large for the memory .* --mm-processor-kwargs"),
    ],
)
def test_a_piece_that_fails_spares_the_others_of_its_step(data, reason):
    fakes = Fakes()
    fakes.encode((b"\1", 0), (data, 0), (b"\2", 0), added=[b"\1", data, b"\2"])
    with pytest.raises(BrokenImage, match=reason):
        fakes.cache.piece(data, 0)
    assert [fakes.cache.piece(each, 0)[0].item() for each in (b"\1", b"\2")] == [300, 600]


def test_a_released_image_frees_its_own_memory():
    fakes = Fakes()
    fakes.encode((b"\1", 0), (b"\2", 0), added=[b"\1", b"\2"])
    first = weakref.ref(fakes.cache.piece(b"\1", 0))
    fakes.encode(released=(b"\1",))
    assert first() is None
    assert fakes.cache.piece(b"\2", 0).untyped_storage().nbytes() == 2 * 2
    fakes.cache.clear()
    with pytest.raises(KeyError):
        fakes.cache.piece(b"\2", 0)
