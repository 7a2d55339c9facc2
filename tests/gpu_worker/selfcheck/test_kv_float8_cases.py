"""The start-up check over a float8 cache passes right kernels, and fails wrong ones."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.checkpoint.config import HeadShape
from gpu_worker.kernels import reference
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.case import TOLERANCES
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import AttentionShape, KernelShapes, LatentShape, RopeShape
from tests.support.kv_float8 import FLOAT8
from tests.support.marks import each_device

CPU = torch.device("cpu")
HEADS = HeadShape(6, 2, 24)
ROPE = RopeShape(
    heads=HEADS,
    turned=16,
    spread=False,
    parts="qkv",
    norm="head",
    value_norm=False,
    query_scales=False,
    stride=240,
)
ROPES = (ROPE, replace(ROPE, parts="qk", value_norm=True), replace(ROPE, parts="q"))
LATENT = LatentShape(
    heads=3, query_rank=0, latent_dim=24, nope_dim=10, rope_dim=8, value_dim=14, interleaved=True
)
CALLS = (*ROPES, AttentionShape(HEADS, AttentionSpec(0.2, window=40)), LATENT)


def outcomes(ops, dtype, kind="e4m3", device=CPU):
    types = {"dtype": dtype, "stored_dtype": dtype, "kv_dtype": FLOAT8[kind]}
    shapes = KernelShapes(block_size=16, vocab_size=1, calls=CALLS, **types)
    for kernel in (Kernel.ATTENTION, Kernel.LATENT_ATTENTION):
        yield from check_kernel(kernel, ops, shapes, device)


@each_device
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", FLOAT8)
def test_every_backend_passes_with_room_to_spare(device, dtype, kind):
    device = torch.device(device)
    for ops in find_backends(device).by_speed:
        found = list(outcomes(ops, dtype, kind, device))
        assert [each for each in found if not each.error < TOLERANCES[dtype] / 2] == []


@pytest.mark.slow
def test_the_triton_kernels_pass_in_the_interpreter():
    pytest.importorskip("triton", minversion="3.7")
    from gpu_worker.kernels.gpu.ops import TritonOps
    from tests.support.triton_modes import interpreting

    with interpreting():
        assert {each.problem for each in outcomes(TritonOps(3), torch.float16)} == {None}


def truncating(x, scales, dtype, narrow=reference.narrow):
    return narrow(((x.float() / scales).view(torch.int32) & -(2**20)).view(torch.float32), 1, dtype)


def overflowing(x, scales, dtype, narrow=reference.narrow):
    return narrow(x.where((x / scales).abs() < 464, torch.nan), scales, dtype)


def with_the_first_heads_scale(x, scales, dtype, narrow=reference.narrow):
    return narrow(x, scales[0], dtype)


@pytest.mark.parametrize("fault", [truncating, overflowing, with_the_first_heads_scale])
def test_a_wrong_write_fails_even_in_bfloat16(fault, monkeypatch):
    def store(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(reference, "narrow", fault)
            reference.store(*arguments)

    ops = PortableOps()
    ops.store = store
    [failed] = (each for each in outcomes(ops, torch.bfloat16) if each.problem)
    assert failed.case.startswith("the KV write") and "an error of" in failed.problem


def test_attention_that_swaps_the_scales_fails():
    ops = PortableOps()
    ops.attention = lambda queries, cache, *rest: reference.attention(
        queries, replace(cache, scales=cache.scales.flip(0)), *rest
    )
    assert any("an error of" in (each.problem or "") for each in outcomes(ops, torch.bfloat16))
