"""A kernel that is launched early waits before it touches memory, going by its PTX."""

import re

import pytest
import torch

from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.quantization.random import random_matrix
from tests.support.forms import FORMS
from tests.support.paged import make_batch, make_cache

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.decode import decode_choice
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.linear import Matrix, fused_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from tests.support.triton_modes import recording

# Loads, stores, atomics and copies. A prefetch is only a hint, and L2 is coherent.
ACCESS = re.compile(r"\b(ld|st|atom|red)\.[\w.:]*global|\bcp\.async\.(ca|cg|bulk\.tensor)")
PREFETCHING = {"_matvec", "_gemm"}
EARLY = PREFETCHING | {"_rms_norm", "_act_and_mul", "_rope_and_store", "_paged_decode"}
EARLY |= {"_merge_attention", "_matmul", "_packed_matmul", "_sum_splits"}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launches_of_a_layer(ops):
    batch, cache = make_batch([(1, 1)]), make_cache(ops, 2, 16, 1, 32, torch.bfloat16)
    product = ops.prepare_linear(empty(64, 1024))
    many = fused_choice(Matrix(64, 1024, torch.bfloat16, ops.choices.capability), 64, True)
    decoding = decode_choice(Heads(1, 2, 32, 16, torch.bfloat16))
    ops.choices[many], ops.choices[decoding] = many.candidates[-1], decoding.candidates[-1]
    matrix = random_matrix(FORMS["Q4_K"], 64, 1024, torch.Generator())
    with recording(ops.choices.capability) as variants:
        for tokens in (n for n in (1, 2, 64) if product.fuses(n, gated=True)):
            product.after_norm(empty(tokens, 1024), empty(1024), 1e-6, None, "silu")
        ops.prepare_quantized_linear([matrix], torch.bfloat16, None, False)(empty(2, 1024))
        ops.act_and_mul(empty(1, 64), empty(1, 64), "silu")
        queries = ops.rope_and_store(empty(1, 128), torch.empty(9, 32), cache, batch)
        ops.attention(queries, cache, batch, AttentionSpec(0.1))
    return list(variants.values())


def test_every_kernel_that_is_launched_early_waits_first():
    launches = launches_of_a_layer(TritonOps(132, capability=90))
    early = [each.compile() for each in launches if each.options["launch_pdl"]]
    assert {kernel.name for kernel in early} == EARLY
    for kernel in early:
        before, wait, after = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert wait and ACCESS.search(after) and not ACCESS.search(before), kernel.name
        assert ("prefetch.L2" in before) == (kernel.name in PREFETCHING), kernel.name


@pytest.mark.parametrize(("pipelined", "capability"), [(True, 89), (False, 90)])
def test_an_older_card_and_the_first_step_down_launch_nothing_early(pipelined, capability):
    launches = launches_of_a_layer(TritonOps(132, pipelined, capability))
    assert launches and not any(each.options["launch_pdl"] for each in launches)
