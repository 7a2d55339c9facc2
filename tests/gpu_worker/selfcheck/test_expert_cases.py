"""The start-up check passes right kernels for experts, and notices any option left out."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.checkpoint.config import RouterConfig
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.selfcheck.case import TOLERANCES
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from tests.support.checkpoints import SIZES
from tests.support.logits import CPU

GPT_OSS = FAMILIES["gpt_oss"](SIZES | {"model_type": "gpt_oss", "num_local_experts": 256})
# gpt-oss's experts, behind DeepSeek V3's router with Gemma 4's scales.
ROUTER = RouterConfig(
    sigmoid=True, groups=8, top_groups=4, scale=2.5, choice_bias="bias", expert_scales="scales"
)
CONFIG = replace(GPT_OSS, experts=replace(GPT_OSS.experts, router=ROUTER, top_k=8))
LEFT_OUT = [
    ("route", {"sigmoid": False}),
    ("route", {"choice_bias": None}),
    ("route", {"groups": 1, "top_groups": 1}),
    ("route", {"scale": 1.0}),
    ("route", {"expert_scales": None}),
    ("prepare_experts", {"gate_up_bias": None}),
    ("prepare_experts", {"down_bias": None}),
    ("prepare_experts", {"activation": "silu"}),
]


@torch.inference_mode()
def errors(ops, dtype):
    shapes = shapes_of(CONFIG, Group.single(), dtype, 16)
    return [
        each.error / TOLERANCES[dtype] for each in check_kernel(Kernel.EXPERTS, ops, shapes, CPU)
    ]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_right_kernels_pass_with_room_to_spare(dtype):
    assert max(errors(NativeOps.build(threads=1), dtype)) < 0.5


@pytest.mark.parametrize(("method", "changes"), LEFT_OUT, ids=[min(each) for _, each in LEFT_OUT])
def test_a_kernel_that_leaves_out_an_option_fails(method, changes):
    ops = NativeOps.build(threads=1)
    right = getattr(ops, method)
    setattr(ops, method, lambda *args: right(*args[:-1], replace(args[-1], **changes)))
    assert 1 < max(errors(ops, torch.bfloat16)) < float("inf")
