"""The `gpu` tests' cases at serving's sizes take the paths that they are meant to."""

import pytest

from gpu_worker.kernels.gpu.ops import TritonOps
from octavo.bench.presets import SHAPES
from tests.null_device.checks import forbidding
from tests.null_device.device import Kind
from tests.support.serving_shapes import make_inputs

H100 = 132  # processors


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("layout", "processors", "kernels"),
    [
        ("64_by_1024", H100, {"_decode"}),
        ("1_by_32768", H100, {"_decode", "_merge"}),
        ("1_by_32768", 3, {"_decode"}),
        ("prefill_4096", H100, {"_prefill"}),
        ("chunk_after_4000", H100, {"_prefill"}),
    ],
)
def test_a_case_launches_its_kernels(shape, layout, processors, kernels):
    ops = TritonOps(processors=processors)
    inputs = make_inputs(ops, shape, layout, "cuda")
    with forbidding([Kind.VIOLATION, Kind.SYNC], "in attention") as calls:
        ops.attention(*inputs)
    assert set(calls[Kind.LAUNCH]) == kernels
