"""The Triton kernels in graphs with prompt chunks: captured on padding, replayed on requests."""

import numpy as np
import pytest
import torch

from gpu_worker.batch.layout import GraphShape, Layout
from gpu_worker.forward.cuda_graph import CudaGraphCapture, GraphRunner
from gpu_worker.forward.step import Step
from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.kernels.step import Requests
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.models.model import ForwardOutput
from tests.support.driving import request_table
from tests.support.paged import contents, fill_contexts, poison_cache
from tests.support.tape import TapeCapture

pytestmark = pytest.mark.parametrize(
    ("backend", "variant"),
    [("interpreter", 0), *(pytest.param("cuda", i, marks=pytest.mark.gpu) for i in range(2))],
    indirect=["backend"],
)

HEADS, DIM, BLOCK_SIZE, ROWS, CONTEXT = 3, 16, 4, 8, 96
# Decoding requests and chunks, as (tokens, earlier tokens). Each finds what the last one left.
STEPS = [
    ([(6, 70), (1, 9)], [(17, 40), (2, 0), (9, 3)]),  # every place is taken
    ([], [(5, 0)]),
    ([(1, 33)], [(1, 6), (12, 66)]),
    ([(2, 5)], []),
    ([], [(32, 0)]),
]


class OneAttention:
    """A model of one attention layer, whose input is its queries, keys and values."""

    last_stage = False

    def __init__(self, ops, cos_sin, window):
        self.ops, self.cos_sin, self.window = ops, cos_sin, window

    def forward(self, batch, caches, qkv, aux_layers=()):
        queries = self.ops.rope_and_store(qkv, self.cos_sin, caches[0], batch)
        return ForwardOutput(
            self.ops.attention(queries, caches[0], batch, AttentionSpec(0.25, self.window))
        )


@pytest.mark.parametrize(
    ("shape", "window", "dtype"),
    [
        (GraphShape(32, decodes=2, width=3, chunks=3), None, torch.float32),  # split contexts
        (GraphShape(48, decodes=8, width=6, chunks=4), 20, torch.float16),
        (GraphShape(32, decodes=0, width=1, chunks=3), None, torch.float32),  # a draft model's
    ],
)
@torch.inference_mode()
def test_one_graph_serves_any_lengths_and_padding_writes_no_slot(
    backend, variant, shape, window, dtype
):
    backend.ops = backend.attention_variants()[variant]
    device = torch.device(backend.device)
    tables = request_table(ROWS, CONTEXT, BLOCK_SIZE, backend.ops, device)
    blocks = ROWS * CONTEXT // BLOCK_SIZE
    tables.block_tables[0, :ROWS] = torch.randperm(blocks).view(ROWS, -1)
    cos_sin = backend.random(CONTEXT, DIM, scale=0.5)
    model, twin = (OneAttention(ops, cos_sin, window) for ops in (backend.ops, reference))
    block = BlockLayout([KVCacheSpec(1, DIM, dtype)], [0], BLOCK_SIZE)
    [cache] = KVPool(block, blocks, backend.ops, device).caches
    step = Step(model=model, caches=[cache], table=tables, ops=backend.ops)
    record = CudaGraphCapture() if backend.name == "cuda" else TapeCapture()
    incoming = backend.random(shape.tokens, (HEADS + 2) * DIM, dtype=dtype)
    graphs = GraphRunner(step, record, [shape], incoming)

    for decodes, chunks in STEPS:
        decodes = [(min(length, shape.width), at) for length, at in decodes[: shape.decodes]]
        lens, earlier = np.array(decodes + chunks, np.int32).reshape(-1, 2).T
        rows = np.arange(len(lens))[::-1].copy()
        tables.max_computed[rows] = earlier
        tables.computed[:ROWS] = torch.from_numpy(tables.max_computed)
        layout = Layout.of(tables, rows, lens, len(decodes))
        layout.upload(tables)
        requests, tensors = tables.inputs.requests(len(rows)), layout.empty_tensors(tables)
        copied = tables.tensors._replace(computed=tables.computed.clone())
        if len(rows):
            PortableOps().build_batch(copied, BLOCK_SIZE, requests, tensors)
        batch = layout.batch(tensors, Requests(*(each.clone() for each in requests)))
        poison_cache(cache)
        fill_contexts(cache, batch)
        for stored in (cache.keys, cache.values):
            stored[batch.slot_mapping // BLOCK_SIZE, :, batch.slot_mapping % BLOCK_SIZE] = torch.nan
        expected_cache = KVCache(*contents(cache))
        qkv = backend.random(layout.num_tokens, incoming.shape[1], dtype=dtype)

        assert graphs.shape_for(layout) == shape
        out = graphs.prepare(layout, qkv)().states.hidden[: layout.num_tokens]
        if layout.num_tokens:
            backend.assert_close(out, twin.forward(batch, [expected_cache], qkv).hidden)
        assert not out.as_strided((shape.tokens, HEADS, DIM), out.stride())[len(out) :].any()
        assert torch.equal(contents(cache).isnan(), contents(expected_cache).isnan())
        backend.assert_close(contents(cache).nan_to_num(), contents(expected_cache).nan_to_num())
