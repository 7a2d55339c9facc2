"""The kernels over a float8 cache compile for real GPUs, at Llama's and DeepSeek V3's sizes."""

import pytest
import torch

from gpu_worker.kernels.ops import LatentRope
from tests.support.kv_float8 import FLOAT8, float8_cache
from tests.support.paged import make_batch

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.ops import AttentionSpec
from tests.support.triton_compile import compile_all, overlaps_loads

pytestmark = pytest.mark.slow
BATCH = make_batch([(1, 1)], [(5, 5)])


def attend(ops, dtype, kv_dtype):
    cache, qkv = float8_cache(ops, BATCH, 8, 128, kv_dtype), torch.empty(6, 48 * 128, dtype=dtype)
    queries = ops.rope_and_store(qkv, torch.empty(9, 128), cache, BATCH)
    ops.attention(queries, cache, BATCH, AttentionSpec(0.1))


def attend_to_latents(ops, dtype, kv_dtype):
    cache = float8_cache(ops, BATCH, 1, 512, kv_dtype, rope_dim=64)
    absorbed, turned = (torch.empty(6, 128, dim, dtype=dtype) for dim in (512, 64))
    rope = LatentRope(torch.empty(512, dtype=dtype), 1e-6, torch.empty(9, 64), True)
    ops.latent_rope_and_store(turned, torch.empty(6, 576, dtype=dtype), rope, cache, BATCH)
    ops.latent_attention(absorbed, turned, cache, BATCH, 0.1)


@pytest.mark.parametrize("run", [attend, attend_to_latents])
@pytest.mark.parametrize(
    ("capability", "dtype", "kind"),
    [(80, torch.bfloat16, "e4m3"), (90, torch.bfloat16, "e4m3"), (80, torch.float16, "e5m2")],
)
def test_the_defaults_fit_and_load_ahead(run, capability, dtype, kind):
    ops = TritonOps(processors=108, capability=capability)
    compiled = compile_all(capability, lambda: run(ops, dtype, FLOAT8[kind]))
    attention = [each for each in compiled if each.name.endswith(("_decode", "_prefill"))]
    assert len(attention) == 2
    for kernel in attention:
        assert "mma" in kernel.asm["ptx"], f"{kernel.name} uses no tensor cores"
        assert ("e4m3x2" in kernel.asm["ptx"]) == (capability == 90)
        assert overlaps_loads(kernel), kernel.name
