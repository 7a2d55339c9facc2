"""Which kernels attention launches at serving's sizes."""

import pytest

from gpu_worker.kernels.gpu.attention import backend_choice
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.sdpa import FLASH
from octavo.bench.presets import SHAPES
from tests.null_device.checks import forbidding
from tests.null_device.device import Kind
from tests.support.serving_shapes import make_inputs

H100 = 132  # processors


def launches(ops, inputs):
    with forbidding([Kind.VIOLATION, Kind.SYNC, Kind.PAGEABLE_COPY], "in attention") as calls:
        ops.attention(*inputs)
    return set(calls[Kind.LAUNCH])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("layout", "pipelined", "kernels"),
    [
        ("64_by_1024", True, {"_divide_decoding", "_paged_decode"}),
        ("1_by_32768", True, {"_divide_decoding", "_paged_decode"}),
        ("1_by_32768", False, {"_divide_decoding", "_paged_decode", "_merge_attention"}),
        ("prefill_4096", True, {"_paged_prefill"}),
        ("chunk_after_4000", True, {"_paged_prefill"}),
    ],
)
def test_a_case_launches_its_kernels(shape, layout, pipelined, kernels):
    ops = TritonOps(H100, pipelined)
    assert launches(ops, make_inputs(ops, shape, layout, "cuda")) == kernels


@pytest.mark.parametrize("shape", SHAPES)
def test_pytorchs_flash_attention_takes_a_prompt_without_waiting(shape):
    ops = TritonOps(H100)
    queries, cache, *_ = inputs = make_inputs(ops, shape, "prefill_4096", "cuda")
    ops.choices[backend_choice(FLASH, Heads.of(cache, queries))] = FLASH
    launched = launches(ops, inputs)
    assert "_paged_prefill" not in launched
    assert any("flash_fwd" in name for name in launched)
