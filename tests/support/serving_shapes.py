"""Attention at the sizes that serving has. Only these keep a GPU's pipelined loops going."""

import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec
from octavo.bench.presets import SHAPES
from tests.support.paged import make_batch, poisoned_cache

BATCHES = {
    "64_by_1024": {"decodes": [(1, 1024)] * 64},
    "63_short_and_32000": {"decodes": [(1, 100)] * 63 + [(1, 32_000)]},
    "1_by_32768": {"decodes": [(1, 32_768)]},
    "prefill_4096": {"prefills": [(4096, 4096)]},
    "chunk_after_4000": {"prefills": [(500, 4500)]},
}
# bfloat16 rounds to 0.002 of a value. Losing 64 keys of 32,768 gives more than 0.03.
TOLERANCE = 0.015


def make_inputs(ops, shape, layout, device):
    """The arguments of `Ops.attention` for one layer of a shape, in bfloat16."""
    config = SHAPES[shape]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    batch, dim = make_batch(**BATCHES[layout], device=device), config["head_dim"]
    cache = poisoned_cache(ops, batch, kv_heads, dim, torch.bfloat16)
    queries = torch.randn(len(batch.slot_mapping), heads, dim).to(device, torch.bfloat16)
    return queries, cache, batch, AttentionSpec(dim**-0.5)


def worst_error(out, inputs):
    """Of any token's head, relative to its size.

    An average over thousands of random values is near zero, so an absolute tolerance would let
    zeros pass.
    """
    expected = reference.attention(*inputs).float().cpu()
    return float(((out.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
