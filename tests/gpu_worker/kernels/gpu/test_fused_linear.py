"""Products that take in the residual add and the norm before them, and the activation after."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels import reference
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.models.loader import load_model
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import KernelShapes, LinearShape
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.marks import triton_only
from tests.support.opening import opened
from tests.support.paged import make_batch, make_cache

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.linear import (
    BATCHES,
    Matrix,
    TritonLinear,
    fused_choice,
    product_choice,
)
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.selfcheck import linear_cases

pytestmark = triton_only


def check(backend, dtype, most, tokens, outputs, inputs, *, gated, extras, scale=3.0, norm=None):
    """Every tiling of the choice for up to `most` tokens. `extras` are a bias and a residual."""
    weight = backend.random(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias = backend.random(outputs, dtype=dtype) if extras else None
    x = backend.random(tokens, 2 * inputs, dtype=dtype, scale=scale)[:, inputs:]
    residual = backend.random(tokens, inputs, dtype=dtype) if extras else None
    arguments = (x, backend.random(inputs, dtype=norm or dtype, scale=0.5), 0.5, residual, gated)
    expected, total = reference.linear_after_norm(*arguments, weight, bias)
    product = backend.ops.prepare_linear(weight, bias)
    matrix = Matrix(outputs, inputs, dtype, backend.ops.choices.capability)
    choice = fused_choice(matrix, most, bool(gated))
    assert any(choice.candidates)
    for tiling in filter(None, choice.candidates):
        backend.ops.choices[choice] = tiling
        out, stream = product.after_norm(*arguments)
        backend.assert_close(out, expected)
        assert torch.equal(stream, total)  # so that ranks which choose differently stay the same


@pytest.mark.parametrize(("gated", "extras"), [("silu", True), (None, False)])
@pytest.mark.parametrize(
    ("most", "tokens", "outputs", "inputs"),
    [(1, 1, 10, 2100), (1, 1, 6, 24), (16, 3, 70, 200)],
)
def test_matches_the_reference_at_odd_sizes(
    backend, dtype, most, tokens, outputs, inputs, gated, extras
):
    check(backend, dtype, most, tokens, outputs, inputs, gated=gated, extras=extras)


@pytest.fixture
def with_tma(backend):
    """With three processors, so that each program takes several tiles."""
    if backend.name == "cuda" and backend.ops.choices.capability < 90:
        pytest.skip("this card has no TMA")
    return replace(backend, ops=TritonOps(processors=3, capability=90))


@pytest.mark.parametrize(("gated", "extras"), [("silu", True), ("gelu_tanh", False), (None, True)])
@pytest.mark.parametrize(
    ("most", "tokens", "outputs", "inputs"),
    [(16, 3, 80, 200), (64, 33, 144, 72), (256, 130, 48, 136)],
)
def test_tiles_that_tma_copies_match_the_reference(
    with_tma, most, tokens, outputs, inputs, gated, extras
):
    check(with_tma, torch.float16, most, tokens, outputs, inputs, gated=gated, extras=extras)


def test_more_tokens_than_one_band_of_tiles(with_tma):
    check(with_tma, torch.float16, None, 2200, 272, 72, gated="silu", extras=True)


def test_tma_keeps_a_wide_result_unrounded(with_tma):
    weight, x = (with_tma.random(rows, 136, dtype=torch.float16, scale=0.1) for rows in (48, 19))
    product = with_tma.ops.prepare_linear(weight, None, wide=True)
    choice = product_choice(Matrix(48, 136, torch.float16, 90), 64)
    with_tma.ops.choices[choice] = choice.candidates[1]
    with_tma.assert_close(product(x), x.float() @ weight.float().T)


@pytest.mark.parametrize("tokens", [1, 16])
def test_gelu_after_a_norm_whose_weight_is_float32(backend, tokens):
    options = {"gated": "gelu_tanh", "extras": True, "norm": torch.float32}
    check(backend, torch.float16, tokens, tokens, 10, 64, **options)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_stream_whose_squares_overflow_float16(backend, tokens):
    check(backend, torch.float16, tokens, tokens, 10, 64, gated=None, extras=True, scale=12_000)


def test_every_tiling_of_one_token_alone_keeps_a_wide_result_unrounded(backend):
    weight, x = (backend.random(rows, 2100, dtype=torch.float16, scale=0.1) for rows in (13, 1))
    product = backend.ops.prepare_linear(weight, None, wide=True)
    choice = product_choice(Matrix(13, 2100, torch.float16, backend.ops.choices.capability), 1)
    for tiling in choice.candidates:
        backend.ops.choices[choice] = tiling
        backend.assert_close(product(x), x.float() @ weight.float().T)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_a_rank_that_fuses_and_one_that_does_not_agree_with_transformers(backend, tmp_path, tokens):
    """The ranks are threads. They take turns, since the interpreter runs one kernel at a time."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 21, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder = write_checkpoint(tmp_path, "llama", attention_bias=True, mlp_bias=True, **sizes)
    checkpoint, device = opened(folder), torch.device(backend.device)
    turn, barrier, partials = threading.Lock(), threading.Barrier(2, timeout=60), {}

    class Threads(Group):
        def _sum(self, partial):
            partials[self.rank] = partial.clone()
            turn.release()
            barrier.wait()
            total = partials[0] + partials[1]
            barrier.wait()
            turn.acquire()
            return partial.copy_(total)

    @torch.inference_mode()
    def hidden_states(rank):
        ops, group = TritonOps(1, pipelined=rank == 0), Threads(rank=rank, tp_size=2)
        batch = make_batch([], [(tokens, tokens)], device=device)
        batch.token_ids.copy_(torch.arange(tokens))
        caches = [make_cache(ops, 2, 16, 1, 16, torch.float32, device) for _ in range(2)]
        with turn:
            model = load_model(checkpoint, ops, device, torch.float32, group)
            return model.forward(batch, caches).hidden.cpu()

    with ThreadPoolExecutor(2) as ranks:
        first, second = ranks.map(hidden_states, range(2))
    assert torch.equal(first, second)
    expected = reference_model(folder).model(torch.arange(tokens)[None]).last_hidden_state[0]
    torch.testing.assert_close(first, expected, atol=2e-4, rtol=1e-4)


def test_cublas_keeps_many_tokens_until_a_timing_says_otherwise(backend):
    product = backend.ops.prepare_linear(backend.random(8, 8))
    assert [n for n in (0, 1, 16, 17, 256, 257) if product.fuses(n, gated=True)] == [1, 16]
    with pytest.raises(ValueError, match="does not fuse 17 tokens"):
        product.after_norm(backend.random(17, 8), backend.random(8), 1e-6, None, "silu")


def test_the_first_step_down_fuses_nothing(backend):
    product = TritonOps(processors=3, pipelined=False).prepare_linear(backend.random(8, 8))
    assert not any(product.fuses(tokens, gated=False) for tokens in linear_cases.BATCH_TOKENS)


FAULTS = {
    "none": lambda right, *args: right(*args),
    "no residual": lambda right, *args: right(*args[:-2], None, args[-1]),
    "a stale stream": lambda right, own, x, *rest: (right(own, x, *rest)[0], x),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_start_up_check_fails_a_wrong_fused_product(backend, monkeypatch, fault):
    right = TritonLinear.after_norm
    monkeypatch.setattr(TritonLinear, "after_norm", lambda *args: FAULTS[fault](right, *args))
    gate_up = LinearShape("gate and up", 12, 40, bias=True, normed=True, activation="silu")
    dtypes = {"dtype": torch.float16, "stored_dtype": torch.float16}
    shapes = KernelShapes(block_size=1, vocab_size=1, calls=(gate_up,), **dtypes)
    outcomes = check_kernel(Kernel.LINEAR, backend.ops, shapes, torch.device(backend.device))
    failed = [each.case for each in outcomes if each.problem]
    wrong = [f"gate and up, {tokens} x 40 x 12, after an add and a norm" for tokens in (1, 13)]
    assert failed == ([] if fault == "none" else wrong)


def test_the_start_up_check_has_a_case_for_every_fused_kernel(backend):
    reached = [
        next(most for most in BATCHES if n <= (most or n)) for n in linear_cases.BATCH_TOKENS
    ]
    assert tuple(reached) == BATCHES
