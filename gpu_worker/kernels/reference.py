"""What each operation computes, in plain PyTorch: the twins that the kernels are tested against.

They are written to be read, and serve requests only where a faster kernel has failed its check.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.noise import gumbel_noise
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm, KVCache, SamplingMetadata


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def embed(table: Tensor, token_ids: Tensor, first: int | None = None) -> Tensor:
    rows = token_ids.long() - (first or 0)
    held = (rows >= 0) & (rows < len(table))
    return torch.where(held[:, None], table[rows * held], 0)


def route(scores: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = scores.float().softmax(-1).topk(top_k)
    return ids, weights / weights.sum(-1, keepdim=True) if renormalize else weights


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return normed.to(x.dtype) * weight, total


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def linear_after_norm(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    residual: Tensor | None,
    gated: bool,
    weight: Tensor,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    normed, total = rms_norm(x, norm_weight, eps, residual)
    product = linear(normed, weight, bias)
    return silu_and_mul(product) if gated else product, total


def rope_and_store(
    qkv: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch, norm: HeadNorm | None = None
) -> Tensor:
    heads = qkv.view(len(qkv), -1, cache.head_dim)
    queries, keys, values = heads.tensor_split((-2 * cache.kv_heads, -cache.kv_heads), dim=1)
    if norm is not None:
        queries, _ = rms_norm(queries, norm.query_weight, norm.eps)
        keys, _ = rms_norm(keys, norm.key_weight, norm.eps)
    cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)

    store(rotate(keys), values, cache, batch)
    return rotate(queries)


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    live = batch.slot_mapping >= 0
    slots = batch.slot_mapping[live]
    blocks, offsets = slots // cache.block_size, slots % cache.block_size
    cache.keys[blocks, :, offsets] = keys[live]
    cache.values[blocks, :, offsets] = values[live]


def attention(queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec) -> Tensor:
    out = queries.new_zeros(queries.shape)
    starts = batch.query_start_loc.tolist()
    group = queries.shape[1] // cache.kv_heads
    for request, context in enumerate(batch.seq_lens.tolist()):
        if context == 0:
            continue
        first, last = starts[request : request + 2]
        oldest = max(context - (last - first) + 1 - (spec.window or context), 0)
        seen = torch.arange(oldest, context, device=queries.device)
        blocks = batch.block_tables[request, seen // cache.block_size]
        keys, values = (
            stored[blocks, :, seen % cache.block_size].repeat_interleave(group, 1).float()
            for stored in (cache.keys, cache.values)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[first:last].float(), keys) * spec.scale
        if spec.softcap is not None:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        age = seen[len(seen) - (last - first) :, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= (spec.window or context)), -torch.inf)
        out[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return out


def divide_decoding(
    batch: ForwardBatch, window: int | None, group: int, rows: int, keys: int, runs: int
) -> tuple[Tensor, Tensor]:
    """How a GPU cuts decoding into equal runs: the `starts` and `spans` of `gpu/decode.py`."""
    work = []
    requests = zip(batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist(), strict=True)
    for length, context in list(requests)[: batch.num_decodes]:
        positions = [context - length + row // group for row in range(length * group)]
        for first in range(0, batch.max_decode_len * group, rows):
            if own := positions[first : first + rows]:
                oldest = max(own[0] + 1 - window, 0) if window else 0
                work.append(math.ceil(max(own[-1] + 1 - oldest, 1) / keys))
            else:
                work.append(0)
    starts = torch.tensor([0, *work]).cumsum(0)
    edges = torch.arange(runs + 1)[:, None] * math.ceil(sum(work) / runs)
    finished = (starts[1:] <= edges[:-1]).sum(1)
    begun = (starts[:-1] < edges[1:].clamp(max=sum(work))).sum(1)
    return starts.int(), torch.stack((finished, begun), dim=1).int()


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, first_expert: int = 0
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for local in range(len(gate_up)):
        share = (weights * (ids == first_expert + local)).sum(-1, keepdim=True)
        out += share * F.linear(silu_and_mul(F.linear(x, gate_up[local])), down[local])
    return out.to(x.dtype)


def cutoffs(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """The lowest logit that each row keeps: [rows]."""
    vocabulary = logits.shape[1]
    ranked = logits.sort(descending=True).values
    odds = ((ranked - ranked[:, :1]).double() / metadata.temperatures[:, None]).exp()
    top_ks = torch.where(metadata.top_ks > 0, metadata.top_ks, vocabulary).clamp(max=vocabulary)
    kept = ranked >= ranked.gather(1, top_ks[:, None].long() - 1)
    mass = (odds * kept).cumsum(-1)
    top_ps = metadata.top_ps[:, None]
    kept &= (mass - odds < top_ps * mass[:, -1:]) | (top_ps >= 1)
    kept &= odds >= metadata.min_ps[:, None]
    return ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))[:, 0]


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    noise = gumbel_noise(metadata.seeds, metadata.choices, metadata.positions, tokens)
    scores = logits + metadata.temperatures[:, None].double() * noise
    scores = scores.masked_fill(logits < cutoffs(logits, metadata)[:, None], -torch.inf)
    return scores.argmax(-1).int()
