"""Products that take in the residual add and the norm before them, and the activation after."""

import pytest
import torch

from gpu_worker.kernels import reference

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.linear import FUSED_TOKENS, fused_choice, matvec_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.selfcheck import linear_cases

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def check(backend, dtype, most, tokens, outputs, inputs, *, gated, extras, scale=3.0):
    """Every tiling of the choice for up to `most` tokens. `extras` are a bias and a residual."""
    weight = backend.random(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias = backend.random(outputs, dtype=dtype) if extras else None
    x = backend.random(tokens, 2 * inputs, dtype=dtype, scale=scale)[:, inputs:]
    residual = backend.random(tokens, inputs, dtype=dtype) if extras else None
    arguments = (x, backend.random(inputs, dtype=dtype, scale=0.5), 0.5, residual, gated)
    expected, total = reference.linear_after_norm(*arguments, weight, bias)
    product = backend.ops.prepare_linear(weight, bias)
    choice = fused_choice(most, outputs, inputs, dtype, gated)
    for tiling in filter(None, choice.candidates):
        backend.ops.choices[choice] = tiling
        out, stream = product.after_norm(*arguments)
        backend.assert_close(out, expected)
        assert torch.equal(stream, total)  # so that ranks which choose differently stay the same


@pytest.mark.parametrize(("gated", "extras"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("most", "tokens", "outputs", "inputs"),
    [(1, 1, 14, 2100), (1, 1, 6, 24), (16, 3, 70, 200), (64, 33, 130, 72), (256, 65, 38, 100)],
)
def test_matches_twin_at_odd_sizes(backend, dtype, most, tokens, outputs, inputs, gated, extras):
    check(backend, dtype, most, tokens, outputs, inputs, gated=gated, extras=extras)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_stream_whose_squares_overflow_float16(backend, tokens):
    check(backend, torch.float16, tokens, tokens, 10, 64, gated=False, extras=True, scale=12_000)


def test_every_tiling_of_one_token_alone_keeps_a_wide_result_unrounded(backend):
    weight, x = (backend.random(rows, 2100, dtype=torch.float16, scale=0.1) for rows in (13, 1))
    product = backend.ops.prepare_linear(weight, None, wide=True)
    choice = matvec_choice(13, 2100, torch.float16)
    for tiling in choice.candidates:
        backend.ops.choices[choice] = tiling
        backend.assert_close(product(x), x.float() @ weight.float().T)


def test_cublas_keeps_many_tokens_until_a_timing_says_otherwise(backend):
    product = backend.ops.prepare_linear(backend.random(8, 8))
    assert [n for n in (0, 1, 16, 17, 256, 257) if product.fuses(n, gated=True)] == [1, 16]
    with pytest.raises(ValueError, match="does not fuse 17 tokens"):
        product.after_norm(backend.random(17, 8), backend.random(8), 1e-6, None, gated=True)


def test_the_first_step_down_fuses_nothing(backend):
    product = TritonOps(processors=3, pipelined=False).prepare_linear(backend.random(8, 8))
    assert not any(product.fuses(tokens, gated=False) for tokens in FUSED_TOKENS)


def test_the_start_up_check_has_a_case_for_every_fused_kernel(backend):
    reached = [next(most for most in FUSED_TOKENS if n <= most) for n in linear_cases.FUSED_TOKENS]
    assert tuple(reached) == FUSED_TOKENS
