"""Cases for latent attention, over shuffled blocks in a pool of NaN."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache, LatentRope, Ops
from gpu_worker.kv_cache.spec import LatentCacheSpec
from gpu_worker.selfcheck.attention_cases import Requests, in_pieces, paged, whole_contexts
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.shapes import LatentShape
from gpu_worker.selfcheck.stored import case_scales, contents


def latent_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    on_gpu = inputs.device.type == "cuda"
    many, chunk = (72, 300) if on_gpu else (5, 20)
    batches: dict[str, tuple[Requests, Requests]] = {
        "one long context": ([(1, 4200 if on_gpu else 1100)], []),
        f"{many} decoding": ([(1, 1 + 300 * i // many) for i in range(many)], []),
        "drafts and chunks": ([(4, 18), (1, 65)], [(chunk, chunk + 120), (5, 5)]),
    }
    if on_gpu:
        batches["a long context among short"] = ([(1, 90), (1, 16_000), (1, 7), (3, 200)], [])
    if inputs.thorough:
        batches["64 decoding at 1,024"] = ([(1, 1024)] * 64, [])
        batches["a prompt of 512"] = ([], [(512, 512)])
    for shape in inputs.shapes.of(LatentShape):
        yield from _product_cases(ops, inputs, shape)
        yield _rope_case(ops, inputs, shape)
        for name, (decodes, chunks) in batches.items():
            yield latent_case(ops, inputs, f"{name}, {shape.heads} heads", shape, decodes, chunks)


def latent_case(
    ops: Ops, inputs: Inputs, name: str, shape: LatentShape, decodes: Requests, chunks: Requests
) -> Case:
    requests, size = [*decodes, *chunks], inputs.shapes.block_size
    batch, cache = _paged(ops, inputs, shape, decodes, chunks)
    everything = whole_contexts(batch, requests, size)
    stored = inputs.normal(len(everything.positions), 1, cache.head_dim)
    reference.store(stored, stored[..., : shape.latent_dim], cache, everything)
    absorbed, turned = (
        inputs.normal(len(batch.positions), shape.heads, dim)
        for dim in (shape.latent_dim, shape.rope_dim)
    )
    scale = 2 * cache.head_dim**-0.5  # so that a key which is left out changes the result
    seen = sum(n * (length - n // 2) for n, length in requests)
    pieces = in_pieces(batch, requests, size)
    return Case(
        name,
        partial(ops.latent_attention, absorbed, turned, cache, batch, scale),
        reference.latent_attention(absorbed, turned, cache, pieces, scale),
        bytes_read=0 if chunks else seen * cache.head_dim * inputs.shapes.cache_dtype.itemsize,
        operations=2 * seen * shape.heads * (cache.head_dim + shape.latent_dim),
    )


def _product_cases(ops: Ops, inputs: Inputs, shape: LatentShape) -> Iterator[Case]:
    for name, outputs, width, beside in (
        ("absorbing keys", shape.latent_dim, shape.nope_dim, shape.rope_dim),
        ("values from latents", shape.value_dim, shape.latent_dim, 0),
    ):
        weight = inputs.weight(shape.heads, outputs, width)
        product = ops.prepare_head_linear(weight)
        for tokens in inputs.token_counts:
            x = inputs.normal(tokens, shape.heads, width + beside)[..., :width]
            yield Case(
                f"{name}, {tokens} x {shape.heads} x {width}",
                partial(product, x),
                reference.head_linear(x, weight),
                bytes_read=weight.nbytes,
                operations=2 * tokens * weight.numel(),
            )


def _rope_case(ops: Ops, inputs: Inputs, shape: LatentShape) -> Case:
    batch, cache = _paged(ops, inputs, shape, [(1, 40)], [(21, 30)])
    rows = cache.keys.to(inputs.shapes.dtype, copy=True)
    exact = KVCache(rows, rows[..., : shape.latent_dim])
    queries = inputs.normal(22, shape.heads, shape.nope_dim + shape.rope_dim)[..., shape.nope_dim :]
    # Far from a mean square of 1, so that a norm which is left out shows.
    compressed = inputs.normal(22, shape.query_rank + cache.head_dim, std=3)[:, shape.query_rank :]
    angles = inputs.normal(40, shape.rope_dim // 2, std=3, dtype=torch.float32)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    rope = LatentRope(inputs.norm_weight(shape.latent_dim), 1e-6, cos_sin, shape.interleaved)

    def results(turned: Tensor, of: KVCache) -> tuple[Tensor, Tensor]:
        return turned.flatten(0, 1), contents(of, exact)[0]

    return Case(
        "rope and the write of latents",
        lambda: results(ops.latent_rope_and_store(queries, compressed, rope, cache, batch), cache),
        results(reference.latent_rope_and_store(queries, compressed, rope, exact, batch), exact),
    )


def _paged(
    ops: Ops, inputs: Inputs, shape: LatentShape, decodes: Requests, chunks: Requests
) -> tuple[ForwardBatch, KVCache]:
    dtype, scales = inputs.shapes.cache_dtype, case_scales(inputs.shapes, 1, latent=True)
    layer = LatentCacheSpec(shape.latent_dim, shape.rope_dim, dtype, scales=scales)
    return paged(ops, inputs, layer, decodes, chunks)
