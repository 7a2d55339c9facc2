"""KV on the wire and on disk: drawn entries come back, and damage never passes for KV."""

import shutil
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

from gpu_worker.kv_connector.disk.folder import BLOCKS, HEADER_BYTES, INDEX, Folder, Header
from gpu_worker.kv_connector.disk.index import RECORD, ident_of
from gpu_worker.kv_connector.disk.store import OwnStore
from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc import frames
from octavo_core.protocol.kv_transfer import STATE
from tests.support.damage import cases, json_files, refused_only_with, spliced
from tests.support.kv_peers import FakeHolder, content

SMALL_FRAMES = patch.multiple(frames, FRAME_BYTES=16, MAX_FRAME_BYTES=40, MAX_FRAME_ENTRIES=3)
PULLS = st.lists(st.tuples(st.integers(1, 100), st.booleans()), min_size=1, max_size=8)


def pull(entries):
    """The frames, the sizes that were asked for, and the entries that the peer has, by place."""
    keys = [Key(0, b"lost" * lost + bytes([at])) for at, (_, lost) in enumerate(entries)]
    sizes = [size for size, _ in entries]
    held = {
        at: content(keys[at], size).tobytes() for at, (size, lost) in enumerate(entries) if not lost
    }
    return list(frames.FrameWriter(FakeHolder(None), keys, sizes)), sizes, held


def received(sent, sizes):
    reader = frames.FrameReader(sizes)
    for frame in sent:
        yield from ((place, entry.tobytes()) for place, entry in reader.read(frame))
    reader.finish()


@cases(0.5)
@given(PULLS)
def test_entries_of_any_sizes_cross_in_frames(entries):
    with SMALL_FRAMES:
        sent, sizes, held = pull(entries)
        assert list(received(sent, sizes)) == list(held.items())


@cases(0.5)
@given(PULLS, st.booleans(), st.data())
def test_a_damaged_frame_gives_no_wrong_entry(entries, summed_again, data):
    """A faulty peer sums what it has got wrong. Then only places and sizes can be held to."""
    with SMALL_FRAMES, refused_only_with(frames.BadFrame):
        sent, sizes, held = pull(entries)
        at = data.draw(st.integers(0, len(sent) - 1))
        body = data.draw(spliced(sent[at][:-8] if summed_again else sent[at]))
        sent[at], last = body + xxh3_64_digest(body) * summed_again, -1
        for place, entry in received(sent, sizes):
            assert place > last and len(entry) == sizes[last := place]
            assert summed_again or entry == held[place]


SHAPE, NAME, SLOTS = Shape("layout", 2, 32, 3), "v1-000000000000-00000000", 12
KEYS = st.builds(Key, st.sampled_from([0, 1, STATE]), st.binary(max_size=25))
BATCHES = st.lists(st.lists(KEYS, min_size=1, max_size=4), min_size=1, max_size=4)


def open_store(path):
    folder = Folder(path)
    return OwnStore(folder, NAME, SHAPE, folder.open(NAME + INDEX, writes=True), SLOTS)


def write(store, keys):
    entries = [(key, len(key.name), content(key, SHAPE.bytes_of(key.group))) for key in keys]
    store.write(entries, store.growth_for(entries), SimpleNamespace(abandoned=False), list)


def readable(store):
    """The keys that it lists and can read, each of which must have its own bytes."""
    found = {}
    for key, depth in (each for chunk in store.entries() for each in chunk):
        ident, into = ident_of(key), np.empty(SHAPE.bytes_of(key.group), np.uint8)
        if (stored := store.find(ident)) and store.read(ident, stored, into):
            assert np.array_equal(into, content(key, len(into)))
            found[key] = depth
    return found


def filled(path, batches):
    shutil.rmtree(path, ignore_errors=True)
    store = open_store(path)
    for keys in batches:
        write(store, keys)
    store.close()
    return readable(store)


@cases(0.3)
@given(BATCHES)
def test_a_store_that_is_opened_again_holds_what_it_held(tmp_path, batches):
    held = filled(tmp_path / "kv", batches)
    assert held.keys() >= set(batches[-1])
    assert readable(open_store(tmp_path / "kv")) == {key: len(key.name) for key in held}


@cases(0.5)
@given(BATCHES, st.sampled_from([INDEX, BLOCKS]), st.data())
def test_a_damaged_store_gives_no_wrong_entry_and_goes_on_working(tmp_path, batches, suffix, data):
    filled(path := tmp_path / "kv", batches)
    [file], start = path.glob(f"*/*{suffix}"), HEADER_BYTES * (suffix == INDEX)
    sound = file.read_bytes()
    records = [sound[at : at + RECORD.itemsize] for at in range(start, len(sound), RECORD.itemsize)]
    # A power cut may leave whole records in old places.
    stale = st.lists(st.sampled_from(records), max_size=SLOTS + 2).map(b"".join)
    file.write_bytes(sound[:start] + data.draw(spliced(sound[start:]) | stale))
    with refused_only_with():
        readable(store := open_store(path))
        for number in range(3):  # which evicts all that was there
            fresh = [
                Key(STATE, b"new %d" % number),
                *(Key(0, b"new %d%d" % (number, n)) for n in range(3)),
            ]
            write(store, fresh)
            assert readable(store).keys() >= set(fresh)


@cases(0.3)
@given(json_files({"budget": 1 << 30, "beside": {NAME: 5}}))
def test_a_damaged_header_of_a_store_is_one_that_can_be_written_again(tmp_path, header):
    index = Folder(tmp_path).open(NAME + INDEX, writes=True)
    index.write(header.ljust(HEADER_BYTES), 0)
    with refused_only_with():
        assert len(Header.of(index).encode()) == HEADER_BYTES
