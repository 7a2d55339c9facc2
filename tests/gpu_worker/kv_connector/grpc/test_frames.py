"""Frames that no sound peer sends. They are built here from the format's description."""

import random
import struct

import pytest
from xxhash import xxh3_64_digest

from gpu_worker.kv_connector.grpc.frames import (
    MAX_FRAME_BYTES,
    MAX_MESSAGE_BYTES,
    BadFrame,
    FrameReader,
    FrameWriter,
)
from tests.support.kv_peers import FakeHolder, content, keys_of, shape_of

LARGE = MAX_FRAME_BYTES + 1


def summed(body):
    return body + xxh3_64_digest(body)


def frame(data, *places):
    return summed(data + struct.pack(f"<{len(places) + 1}I", *places, len(places)))


def read_all(sizes, frames):
    reader = FrameReader(sizes)
    entries = [(place, entry.tobytes()) for each in frames for place, entry in reader.read(each)]
    reader.finish()
    return entries


def test_frames_as_described_are_read():
    frames = [
        frame(b"aabbb", 0, 2),
        frame(b""),
        frame(b"c", 3),
        frame(b""),
        frame(bytes(LARGE - 1)),
    ]
    assert read_all([2, 9, 3, LARGE], frames) == [
        (0, b"aa"),
        (2, b"bbb"),
        (3, b"c" + bytes(LARGE - 1)),
    ]


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ([b""], "checksum"),
        ([summed(b"")], "too short"),
        ([summed(b"\xff" * 8)], "too short"),
        ([frame(b"a", 0)], "1 bytes for entries of 2"),
        ([frame(b"aaa", 0)], "3 bytes for entries of 2"),
        ([frame(b"aa")], "2 bytes for entries of 0"),
        ([frame(b"aa", 4)], "not asked for"),
        ([frame(b"aaaa", 0, 0)], "twice"),
        ([frame(b"aa", 1), frame(b"aa", 1)], "twice"),
        ([frame(b"aa", 2)], "bytes short"),
        ([frame(b"aa", 2), frame(b"aa", 3)], "bytes short"),
        ([frame(b"aa", 2), frame(bytes(MAX_FRAME_BYTES))], "1 bytes too long"),
    ],
)
def test_a_malformed_frame_is_refused(frames, complaint):
    with pytest.raises(BadFrame, match=complaint):
        read_all([2, 2, LARGE, 2], frames)


def test_any_changed_bit_or_lost_end_is_noticed():
    [sound] = FrameWriter(FakeHolder(shape_of()), keys_of(2), [16, 16])
    assert len(read_all([16, 16], [sound])) == 2
    flipped = [
        (int.from_bytes(sound) ^ 1 << bit).to_bytes(len(sound)) for bit in range(8 * len(sound))
    ]
    for damaged in [*flipped, *(sound[:end] for end in range(len(sound)))]:
        with pytest.raises(BadFrame):
            read_all([16, 16], [damaged])


@pytest.mark.parametrize("seed", range(3))
def test_frames_that_are_kept_stay_as_they_were_made(seed):
    """The writer reuses its buffers, and gRPC may hold on to a frame."""
    sizes = random.Random(seed).choices([1, 700_000, 700_000, MAX_FRAME_BYTES, LARGE], k=12)
    keys = keys_of(len(sizes))
    frames = list(FrameWriter(FakeHolder(shape_of()), keys, sizes))
    assert max(map(len, frames)) <= MAX_MESSAGE_BYTES
    assert read_all(sizes, frames) == [
        (place, content(keys[place], size).tobytes()) for place, size in enumerate(sizes)
    ]
