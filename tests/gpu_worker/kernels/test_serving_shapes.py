"""Attention at real models' shapes and serving's lengths, against the reference."""

from dataclasses import replace

import pytest

from gpu_worker.kernels import reference
from octavo.bench.presets import SHAPES
from tests.support.serving_shapes import BATCHES, TOLERANCE, make_inputs, worst_error


@pytest.mark.parametrize(
    "backend",
    [pytest.param("torch", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", BATCHES)
def test_matches_the_reference_in_bfloat16(backend, shape, layout):
    inputs = make_inputs(backend.ops, shape, layout, backend.device)
    errors = [worst_error(ops.attention(*inputs), inputs) for ops in backend.attention_variants()]
    assert all(error < TOLERANCE for error in errors), errors


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_the_tolerance_notices_one_lost_tile_in_the_longest_context(backend):
    *tensors, spec = inputs = make_inputs(backend.ops, "qwen0.6b", "1_by_32768", "cpu")
    out = reference.attention(*tensors, replace(spec, window=32_768 - 64))
    assert worst_error(out, inputs) > 2 * TOLERANCE
