"""Latent attention's kernels compile for real GPUs, at DeepSeek V3's sizes."""

import pytest
import torch

from gpu_worker.kernels.ops import LatentRope
from tests.support.latents import latent_inputs
from tests.support.paged import make_batch

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.latent_attention import latent_decode_choice, latent_prefill_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from tests.support.triton_compile import compile_all, overlaps_loads

pytestmark = pytest.mark.slow
ATTENTION = {"_latent_decode", "_latent_prefill"}


def attend(ops, heads, dtype):
    inputs = latent_inputs(ops, make_batch([(1, 1)], [(5, 5)]), heads, 512, 64, dtype)
    _, turned, cache, batch, _ = inputs
    compressed = torch.empty(6, 1536 + 576, dtype=dtype)[:, 1536:]
    rope = LatentRope(torch.empty(512, dtype=dtype), 1e-6, torch.empty(9, 64), True)
    ops.latent_rope_and_store(turned, compressed, rope, cache, batch)
    ops.latent_attention(*inputs)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("heads", "dtype"), [(128, torch.bfloat16), (16, torch.bfloat16), (20, torch.float32)]
)
def test_the_defaults_fit_the_smallest_card(capability, heads, dtype):
    compiled = compile_all(capability, lambda: attend(TritonOps(processors=108), heads, dtype))
    assert {kernel.name for kernel in compiled} >= ATTENTION | {"_latent_rope_and_store"}
    for kernel in compiled:
        if kernel.name in ATTENTION and dtype != torch.float32:
            assert "mma" in kernel.asm["ptx"], f"{kernel.name} uses no tensor cores"
            assert overlaps_loads(kernel), kernel.name


@pytest.mark.parametrize(
    ("choose", "heads"),
    [(latent_decode_choice, 16), (latent_decode_choice, 128), (latent_prefill_choice, 128)],
)
def test_every_candidate_of_a_timing_fits_an_a100(choose, heads):
    def run():
        ops, choice = TritonOps(processors=108), choose(Heads(1, heads, 512, 16, torch.bfloat16))
        for tiling in choice.candidates:
            ops.choices[choice] = tiling
            attend(ops, heads, torch.bfloat16)

    compile_all(80, run, {80: 163 * 1024})
