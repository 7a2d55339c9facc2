"""Elements past 2^31. On a CPU the huge tensors are only reserved: few of their pages are used."""

from contextlib import nullcontext

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec, LatentRope
from gpu_worker.kv_cache.spec import LatentCacheSpec
from tests.support.forms import matrix_of
from tests.support.paged import fill_contexts, make_batch, make_metadata

CUDA = pytest.param("cuda", marks=pytest.mark.gpu(alone=True))
triton_only = pytest.mark.parametrize("backend", ["interpreter", CUDA], indirect=True)


def reserve(backend, *shape, dtype=torch.float16):
    try:
        return torch.empty(shape, dtype=dtype, device=backend.device)
    except RuntimeError:
        pytest.skip("this machine cannot reserve a tensor of 2^31 elements")


def last_row(backend):
    if backend.name != "interpreter":
        return nullcontext()
    from tests.support.triton_modes import interpreting

    return interpreting(last_row_only=True)


def test_a_large_pool_is_written_and_read_at_its_far_end(backend):
    blocks = 2**31 // (2 * 16 * 64) + 8
    cache = backend.ops.view_cache(reserve(backend, blocks, 2 * 16 * 64), 16, 1, 64)
    batch = make_batch(
        [(1, 20)], [(5, 30)], blocks=range(blocks - 4, blocks), device=backend.device
    )
    fill_contexts(cache, batch)
    keys, values, queries = (backend.random(6, n, 64, dtype=torch.float16) for n in (1, 1, 2))
    backend.ops.store(keys, values, cache, batch)
    assert torch.equal(cache.values[batch.slot_mapping // 16, :, batch.slot_mapping % 16], values)
    out = backend.ops.attention(queries, cache, batch, AttentionSpec(0.125))
    backend.assert_close(out, reference.attention(queries, cache, batch, AttentionSpec(0.125)))


def test_a_large_pool_of_latents_is_written_and_read_at_its_far_end(backend):
    blocks, ops = 2**31 // (16 * 48) + 8, backend.ops
    cache = LatentCacheSpec(32, 16, torch.float16).view(reserve(backend, blocks, 16 * 48), 16, ops)
    batch = make_batch(
        [(1, 1)], [(20, 20)], blocks=range(blocks - 3, blocks), device=backend.device
    )
    compressed, absorbed, turned = (
        backend.random(21, *shape, dtype=torch.float16) for shape in [(48,), (2, 32), (2, 16)]
    )
    rope = LatentRope(compressed[0, :32], 1e-6, backend.random(20, 16), True)
    ops.latent_rope_and_store(turned, compressed, rope, cache, batch)
    stored = cache.values[batch.slot_mapping // 16, 0, batch.slot_mapping % 16]
    backend.assert_close(stored, reference.rms_norm(compressed[:, :32], rope.norm_weight, 1e-6)[0])
    inputs = absorbed, turned, cache, batch, 0.125
    backend.assert_close(ops.latent_attention(*inputs), reference.latent_attention(*inputs))


@triton_only
def test_rows_times_vocabulary(backend):
    rows, vocabulary = 2**31 // 8192 + 2, 8192
    logits = reserve(backend, rows, vocabulary, dtype=torch.float32)
    logits[-1] = backend.random(vocabulary)
    metadata = make_metadata(rows, backend.device, temperatures=0.0, top_ks=5, seeds=1)
    metadata.temperatures[-1] = 1
    with last_row(backend):
        token = backend.ops.sample(logits, metadata)[-1]
    alone = make_metadata(1, backend.device, top_ks=5, seeds=1)
    assert token == reference.sample(logits[-1:], alone)


@triton_only
def test_the_last_rows_of_a_large_quantised_stack(backend):
    """DeepSeek V3's experts have more than 2 ** 31 bytes in a layer."""
    from gpu_worker.kernels.gpu.packed_matmul import widen
    from gpu_worker.kernels.gpu.packing import pack

    rows, matrix = 2**31 // 4096 + 2, matrix_of("fp8-block", 1, 4096, device=backend.device)
    last = pack(matrix, converts_float8=False)
    codes = reserve(backend, rows, 4096, dtype=torch.int8)
    scales = reserve(backend, rows, 32, dtype=torch.float32)
    codes[-1:], scales[-1:] = last.planes.codes, last.planes.scales
    stack = last._replace(planes=last.planes._replace(codes=codes, scales=scales))
    backend.assert_close(widen(stack, backend.random(1, 4096), rows - 1), matrix.dequantize())


@triton_only
def test_tokens_times_width(backend):
    x = reserve(backend, 2**31 // 4096 + 2, 4096)
    x[-1] = weight = backend.random(4096, dtype=torch.float16)
    with last_row(backend):
        normed = backend.ops.rms_norm(x, weight, 1e-6)[0][-1:].clone()
        activated = backend.ops.act_and_mul(*x.chunk(2, dim=1), "silu")[-1:].clone()
        product = backend.ops.prepare_linear(x)(weight[None] / 4096)[0, -1]
    backend.assert_close(normed, reference.rms_norm(x[-1:], weight, 1e-6)[0])
    backend.assert_close(activated, reference.act_and_mul(*x[-1:].chunk(2, dim=1), "silu"))
    backend.assert_close(product, weight.float().square().mean().half())
