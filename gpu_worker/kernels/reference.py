"""What each operation computes, in plain PyTorch. The kernels are tested against these.

They are written to be read, and serve requests only where a faster kernel has failed its check.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.kv_float8 import narrow, widen
from gpu_worker.kernels.moe import PLAIN, Clamp, ExpertActivation, ExpertOptions, RoutingSpec
from gpu_worker.kernels.noise import gumbel_noise
from gpu_worker.kernels.ops import (
    Activation,
    AttentionSpec,
    HeadNorm,
    KVCache,
    LatentRope,
    Parts,
    SamplingMetadata,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def embed(table: Tensor, token_ids: Tensor, first: int | None = None) -> Tensor:
    rows = token_ids.long() - (first or 0)
    held = (rows >= 0) & (rows < len(table))
    return torch.where(held[:, None], table[rows * held], 0)


def route(logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
    spec.check(logits.shape[1])
    keys = logits.float()  # alone, logits rank as their scores do, and do not round to ties
    scores = keys.sigmoid() if spec.sigmoid else keys.softmax(-1)
    grouped = spec.top_groups < spec.groups
    if grouped or spec.choice_bias is not None:
        keys = scores if spec.choice_bias is None else scores + spec.choice_bias
    if grouped:
        groups = torch.unflatten(keys, 1, (spec.groups, -1))
        sums = groups.topk(2).values.sum(-1)
        best = sums.topk(spec.top_groups).indices
        closed = torch.ones_like(sums, dtype=torch.bool).scatter(1, best, False)
        keys = groups.masked_fill(closed[..., None], -torch.inf).flatten(1)
    ids = keys.topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    if spec.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if spec.scale != 1:
        weights = weights * spec.scale
    return ids, weights if spec.expert_scales is None else weights * spec.expert_scales[ids]


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    runs = torch.unflatten(total, -1, (-1, len(weight)))
    return _normed(runs, weight, eps).flatten(-2), total


def _normed(
    x: Tensor, weight: Tensor | float, eps: float, mean_square: Tensor | None = None
) -> Tensor:
    if mean_square is None:
        mean_square = x.float().square().mean(-1, keepdim=True)
    return (x.float() * torch.rsqrt(mean_square + eps) * weight).to(x.dtype)


def layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    total = x.float() + residual
    return (_normed(total - total.mean(-1, keepdim=True), weight, eps) + bias).to(x.dtype)


def gelu(x: Tensor, approximate: bool) -> Tensor:
    return F.gelu(x.float(), approximate="tanh" if approximate else "none").to(x.dtype)


def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, query_rows: Packing, key_rows: Packing
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    texts = (
        each.float().split_with_sizes(rows.lengths)
        for each, rows in ((queries, query_rows), (keys, key_rows), (values, key_rows))
    )
    return torch.cat(list(map(attend, *texts))).to(queries.dtype)


def sum_squares(x: Tensor, widths: tuple[int, int], factors: tuple[float, float]) -> Tensor:
    first, second = x[:, : sum(widths)].float().square().split_with_sizes(widths, dim=1)
    return torch.stack((first.sum(1) * factors[0], second.sum(1) * factors[1]), dim=1)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def act_and_mul(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation](gate) * x


def linear_after_norm(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    residual: Tensor | None,
    activation: Activation | None,
    weight: Tensor,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    normed, total = rms_norm(x, norm_weight, eps, residual)
    product = linear(normed, weight, bias)
    if activation is None:
        return product, total
    gate, up = product.chunk(2, dim=1)
    return act_and_mul(gate, up, activation), total


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    norm: HeadNorm | None = None,
    parts: Parts = "qkv",
    query_scales: Tensor | None = None,
    spread: bool = False,
) -> Tensor:
    heads = torch.unflatten(qkv, 1, (-1, cache.head_dim))
    count = heads.shape[1] - (len(parts) - 1) * cache.kv_heads
    queries, keys, values = heads.tensor_split((count, count + cache.kv_heads), dim=1)
    if parts == "qk":
        values = keys
    cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        pairs = cos.shape[-1]
        apart = cache.head_dim // 2 if spread else pairs
        a, between, b, after = x.tensor_split((pairs, apart, apart + pairs), dim=-1)
        return torch.cat((a * cos - b * sin, between, b * cos + a * sin, after), -1).to(x.dtype)

    def normed(x: Tensor, weight: Tensor | None, column: int) -> Tensor:
        if norm is None or weight is None:
            return x
        given = None if norm.mean_squares is None else norm.mean_squares[:, column, None, None]
        return _normed(x, weight.view(-1, cache.head_dim), norm.eps, given)

    if parts != "q":
        values = _normed(values, 1, norm.eps) if norm and norm.values else values
        store(rotate(normed(keys, norm.key_weight if norm else None, 1)), values, cache, batch)
    queries = rotate(normed(queries, norm.query_weight if norm else None, 0))
    if query_scales is None:
        return queries
    return (queries * query_scales[batch.positions, None, None]).to(queries.dtype)


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
    live = batch.slot_mapping >= 0
    slots = batch.slot_mapping[live]
    blocks, offsets = slots // cache.block_size, slots % cache.block_size
    for part, (stored, new) in enumerate([(cache.keys, keys), (cache.values, values)]):
        if cache.scales is not None:
            new = narrow(new, cache.scales[part, :, None], stored.dtype)
        stored[blocks, :, offsets] = new[live]


def read(cache: KVCache, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values of some slots: [slots, kv_heads, head_dim] float32."""
    keys, values = cache.keys[blocks, :, offsets], cache.values[blocks, :, offsets]
    if cache.scales is None:
        return keys.float(), values.float()
    return widen(keys, cache.scales[0, :, None]), widen(values, cache.scales[1, :, None])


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
            each.repeat_interleave(group, 1)
            for each in read(cache, blocks, seen % cache.block_size)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[first:last].float(), keys) * spec.scale
        if spec.softcap is not None:
            scores = soft_cap(scores, spec.softcap)
        age = seen[len(seen) - (last - first) :, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= (spec.window or context)), -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat((scores, spec.sinks[:, None, None].expand(-1, last - first, 1)), -1)
        weights = scores.softmax(-1)[..., : len(seen)]
        out[first:last] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def attend_two_way(
    queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec, out: Tensor
) -> None:
    group = queries.shape[1] // cache.kv_heads
    for piece in batch.images.pieces if batch.images else ():
        end = piece.position + piece.length
        window = spec.window or end
        seen = torch.arange(max(piece.position + 1 - window, 0), end, device=queries.device)
        blocks = batch.block_tables[piece.request, seen // cache.block_size]
        keys, values = (
            each.repeat_interleave(group, 1)
            for each in read(cache, blocks, seen % cache.block_size)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[piece.tokens].float(), keys) * spec.scale
        scores = scores.masked_fill(seen[-piece.length :, None] - seen >= window, -torch.inf)
        out[piece.tokens] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("thi,hoi->tho", x.float(), weight.float()).to(x.dtype)


def latent_rope_and_store(
    queries: Tensor, compressed: Tensor, rope: LatentRope, cache: KVCache, batch: ForwardBatch
) -> Tensor:
    cos, sin = rope.cos_sin[batch.positions, None].chunk(2, dim=-1)
    pairs, axis = ((-1, 2), -1) if rope.interleaved else ((2, -1), -2)

    def rotate(x: Tensor) -> Tensor:
        a, b = torch.unflatten(x, -1, pairs).unbind(axis)
        return torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2).to(x.dtype)

    latents, keys = compressed.tensor_split([len(rope.norm_weight)], dim=-1)
    latents = rms_norm(latents, rope.norm_weight, rope.eps)[0][:, None]
    store(torch.cat((latents, rotate(keys[:, None])), dim=-1), latents, cache, batch)
    return rotate(queries)


def latent_attention(
    absorbed: Tensor, rope_queries: Tensor, cache: KVCache, batch: ForwardBatch, scale: float
) -> Tensor:
    out, starts = absorbed.new_zeros(absorbed.shape), batch.query_start_loc.tolist()
    queries = torch.cat((absorbed, rope_queries), dim=-1).float()
    for request, context in enumerate(batch.seq_lens.tolist()):
        if context == 0:
            continue
        first, last = starts[request : request + 2]
        seen = torch.arange(context, device=out.device)
        blocks = batch.block_tables[request, seen // cache.block_size]
        keys = read(cache, blocks, seen % cache.block_size)[0][:, 0]
        scores = torch.einsum("qhd,kd->hqk", queries[first:last], keys) * scale
        scores = scores.masked_fill(seen[context - (last - first) :, None] < seen, -torch.inf)
        out[first:last] = torch.einsum("hqk,kd->qhd", scores.softmax(-1), keys[:, : out.shape[2]])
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


def expert_activation(gate_up: Tensor, kind: ExpertActivation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if not isinstance(kind, Clamp):
        return ACTIVATIONS[kind](gate) * up
    gate, up = gate.clamp(max=kind.limit), up.clamp(-kind.limit, kind.limit)
    return gate * torch.sigmoid(kind.alpha * gate) * (up + 1)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    first_expert: int = 0,
    options: ExpertOptions = PLAIN,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for local in range(len(gate_up)):
        share = (weights * (ids == first_expert + local)).sum(-1, keepdim=True)
        gate_up_bias, down_bias = options.biases(local)
        inner = expert_activation(F.linear(x, gate_up[local], gate_up_bias), options.activation)
        out += share * F.linear(inner, down[local], down_bias)
    return out.to(x.dtype)


def cutoffs(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """The lowest logit that each row keeps: [rows]."""
    vocabulary = logits.shape[1]
    ranked = logits.sort(descending=True).values
    probs = ((ranked - ranked[:, :1]).double() / metadata.temperatures[:, None]).exp()
    top_ks = torch.where(metadata.top_ks > 0, metadata.top_ks, vocabulary).clamp(max=vocabulary)
    kept = ranked >= ranked.gather(1, top_ks[:, None].long() - 1)
    mass = (probs * kept).cumsum(-1)
    top_ps = metadata.top_ps[:, None]
    kept &= (mass - probs < top_ps * mass[:, -1:]) | (top_ps >= 1)
    kept &= probs >= metadata.min_ps[:, None]
    return ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))[:, 0]


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    noise = gumbel_noise(metadata.seeds, metadata.choices, metadata.positions, tokens)
    scores = logits + metadata.temperatures[:, None].double() * noise
    scores = scores.masked_fill(logits < cutoffs(logits, metadata)[:, None], -torch.inf)
    return scores.argmax(-1).int()
