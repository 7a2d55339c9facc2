"""How a GPU divides the decoding of a batch between its programs."""

from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec
from tests.support.marks import triton_only
from tests.support.paged import make_batch, make_cache, poisoned_cache

pytest.importorskip("triton")

from triton.runtime.interpreter import interpreter_builder

from gpu_worker.kernels.gpu import decode
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.ops import TritonOps


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_one_long_context_among_63_short_is_shared_by_every_program(backend, monkeypatch):
    """The kernel runs as it is, but each walk over keys is noted in place of being taken."""
    contexts = [20 + 3 * index for index in range(63)]
    contexts.insert(40, 32_000)
    batch = make_batch([(1, context) for context in contexts])
    tiles, walked = Counter(), defaultdict(list)

    def note(state, q, positions, head, table, first, end, scoring, masked, shape):
        keys = range(first.handle.data.item(), end.handle.data.item())
        tiles[interpreter_builder.grid_idx] += len(keys[:: shape.keys])
        walked[table.handle.data.item()] += keys
        return state

    monkeypatch.setattr(decode, "attend", note)
    ops = TritonOps(processors=5)
    cache = make_cache(ops, 1, 16, 1, 16, torch.float16)
    ops.attention(backend.random(64, 2, 16).half(), cache, batch, AttentionSpec(0.25))

    assert [sorted(walked[table]) for table in sorted(walked)] == [list(range(n)) for n in contexts]
    needed = sum(-(-context // 64) for context in contexts)
    assert (len(tiles), tiles.total(), max(tiles.values())) == (15, needed, -(-needed // 15))


@triton_only
@pytest.mark.parametrize(
    ("decodes", "window", "runs"),
    [
        ([(1, 100)] * 63 + [(1, 32_000)], None, 7),
        ([(1, 1 + index % 90) for index in range(300)], 70, 3),  # more than one scan takes
        ([(9, 200), (0, 0), (1, 0), (2, 65), (7, 7), (0, 0)], 100, 5),  # drafts and padding
        ([(1, 70)], None, 4),  # less work than runs
        ([(0, 0), (0, 0)], None, 2),
    ],
)
def test_the_division_matches_the_reference(backend, decodes, window, runs):
    batch = make_batch(decodes, [(5, 5)], device=backend.device)
    batch = replace(batch, max_decode_len=max(batch.max_decode_len, 1))
    shape = Heads(3, 3, 16, 16, torch.float16).tiled(16, 64)
    work = decode.divide(batch, window, shape, runs)
    starts, spans = reference.divide_decoding(batch, window, 3, 16, 64, runs)
    assert (work.starts.tolist(), work.spans.tolist()) == (starts.tolist(), spans.tolist())
    assert not work.arrivals.any()


DEFAULT, *OTHERS = decode.decode_choice(Heads(1, 3, 24, 16, torch.float16)).candidates
TILINGS = [DEFAULT, None, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]


@triton_only
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_tiling_and_the_step_down_serve_layer_after_layer(backend, tiling):
    """Two layers share one division, so the first must leave its counters at zero."""
    batch = make_batch([(1, 30), (6, 210), (0, 0), (1, 0), (2, 130)], device=backend.device)
    ops, spec = TritonOps(processors=1, pipelined=tiling is not None), AttentionSpec(0.3, 150)
    cache = poisoned_cache(ops, batch, 1, 24, torch.float16)
    if tiling:
        ops.choices[decode.decode_choice(Heads(1, 3, 24, 16, torch.float16))] = tiling
    for _ in range(1 if tiling is None or tiling.merges_apart else 2):
        queries = backend.random(10, 3, 24, dtype=torch.float16)
        expected = reference.attention(queries, cache, batch, spec)
        backend.assert_close(ops.attention(queries, cache, batch, spec), expected)


@triton_only
def test_more_parts_than_a_merge_loads_at_once(backend):
    batch, ops = make_batch([(1, 9 * 16 + 5)], device=backend.device), TritonOps(processors=4)
    cache = poisoned_cache(ops, batch, 1, 256, torch.float32)  # tiles of 16 keys, 8 parts at once
    arguments = (backend.random(1, 4, 256), cache, batch, AttentionSpec(0.1))
    backend.assert_close(ops.attention(*arguments), reference.attention(*arguments))
