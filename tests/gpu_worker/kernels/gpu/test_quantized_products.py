"""The GPU's quantised products, by every way, against the definition of the weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import PLAIN, Clamp, ExpertOptions
from gpu_worker.kernels.quantized import Form
from gpu_worker.quantization.cutting import take_rows
from gpu_worker.selfcheck.case import TOLERANCES, worst_error
from tests.support.forms import FILE_BITS, FORMS, matrix_of
from tests.support.marks import slow_except, triton_only

pytest.importorskip("triton")

from gpu_worker.kernels.gpu import quantized_linear
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.packed_matmul import count_splits
from gpu_worker.kernels.gpu.packing import pack
from gpu_worker.kernels.gpu.quantized_linear import TILED_TOKENS, Product, way_choice
from gpu_worker.kernels.gpu.rounded_matmul import can_round, round_inputs

pytestmark = triton_only
QUICK = ("AWQ", "NVFP4", "Q5_K", "fp8")
EVERY_FORM = slow_except(QUICK, FORMS)


def assert_near(actual, expected, dtype, slack=0.0):
    assert worst_error(actual, expected.to(actual.dtype)) <= TOLERANCES[dtype] + slack


def choice_of(ops, matrix, dtype, tokens, wide=False):
    product = Product(matrix.form, *matrix.codes.shape, dtype, wide, ops.choices.capability)
    return way_choice(product, next((most for most in TILED_TOKENS if tokens <= most), None))


def check_every_way(backend, matrix, dtype, token_counts, ops=None):
    """But for rounding the inputs, which has tests of its own."""
    ops, weight = ops or backend.ops, matrix.dequantize()
    bias = backend.random(len(weight), dtype=dtype)
    product = ops.prepare_quantized_linear([matrix], dtype, bias, False)
    for tokens in token_counts:
        x = backend.random(tokens, weight.shape[1] + 3, dtype=dtype)[:, 3:]
        choice = choice_of(ops, matrix, dtype, tokens)
        for way in (way for way in choice.candidates if way != "rounded"):
            ops.choices[choice] = way
            out = product(x)
            assert out.dtype == dtype
            assert_near(out, x.float() @ weight.T + bias, dtype)


def test_a_table_holds_the_weights_of_every_form(backend):
    """At a size where the last word, group and super-block are all short."""
    for form in (*FORMS, Form(element="int4", group=96), Form(element="int5", offsets=True)):
        matrix = matrix_of(form, 5, 299, device=backend.device)
        table = backend.ops.prepare_quantized_table(matrix, torch.float32)
        ids = torch.tensor([14, 10, 9, 15, 12], dtype=torch.int32, device=backend.device)
        expected = matrix.dequantize()[[4, 0, 0, 0, 2]]
        expected[2:4] = 0  # another rank's
        torch.testing.assert_close(table.embed(ids, 10), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("converts", [False, True], ids=["by bits", "by the card"])
def test_every_fp8_code_is_widened_exactly(backend, converts):
    if converts and backend.device == "cuda" and not backend.ops.choices.converts_float8:
        pytest.skip("this card has no FP8")
    matrix = matrix_of("fp8", 1, 256, device=backend.device)
    matrix.codes[0] = torch.arange(256)
    if converts and backend.name == "interpreter":  # which reads NaN as 480
        matrix.codes[0, 127::128] = 0
    ops = TritonOps(3, capability=90 if converts else 80)
    row = ops.prepare_quantized_table(matrix, torch.float32).embed(matrix.codes[0, :1].int())
    torch.testing.assert_close(row, matrix.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", EVERY_FORM)
def test_every_form_by_every_kernel(backend, form):
    dtype = torch.float16 if backend.name == "interpreter" else torch.bfloat16
    check_every_way(backend, matrix_of(form, 11, 300, device=backend.device), dtype, (1, 3, 257))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["Q6_K", "GPTQ-8"])
def test_every_tiling_at_odd_sizes(backend, dtype, form):
    check_every_way(backend, matrix_of(form, 133, 150, device=backend.device), dtype, (16, 17, 130))


def test_inputs_that_are_split_between_programs(backend):
    matrix, ops = matrix_of("Q4_0", 9, 2300, device=backend.device), backend.ops
    tilings = choice_of(ops, matrix, torch.float16, 2).candidates
    assert [count_splits(pack(matrix, False), each, 2, programs=9) for each in tilings] == [4, 2]
    check_every_way(backend, matrix, torch.float16, [2])


def test_a_matrix_larger_than_the_scratch_is_widened_in_pieces(backend, monkeypatch):
    monkeypatch.setattr(quantized_linear, "SCRATCH_BYTES", 40 * 64 * 2)
    matrix = matrix_of("Q4_1", 70, 64, device=backend.device)
    check_every_way(backend, matrix, torch.float16, [300], TritonOps(3))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_shard_that_cuts_groups(backend, shuffled):
    matrix = matrix_of("AWQ", 7, 256, 0, backend.device, shuffled=shuffled, shard=range(40, 170))
    check_every_way(backend, matrix, torch.float16, (1, 2))
    assert not backend.ops.prepare_quantized_linear([matrix], torch.float16, None, False).fuses(
        1, gated=False
    )


def test_parts_of_several_forms_beside_floats(backend):
    parts = [matrix_of(form, 5, 64, device=backend.device) for form in ("Q4_K", "Q6_K")]
    floats, bias, x = (
        backend.random(*size, dtype=torch.float16) for size in [(3, 64), (13,), (2, 64)]
    )
    weight = torch.cat([parts[0].dequantize(), floats, parts[1].dequantize()])
    product = backend.ops.prepare_quantized_linear(
        [parts[0], floats, parts[1]], x.dtype, bias, False
    )
    assert_near(product(x), x.float() @ weight.T + bias, x.dtype)
    assert product(x[:0]).shape == (0, 13)


@pytest.mark.parametrize("tokens", [1, 2, 257])
def test_a_head_gives_float32(backend, tokens):
    matrix = matrix_of("Q8_0", 9, 64, device=backend.device)
    x = backend.random(tokens, 64, dtype=torch.float16)
    logits = backend.ops.prepare_quantized_table(matrix, x.dtype).project(x)
    assert logits.dtype == torch.float32
    assert_near(logits, x.float() @ matrix.dequantize().T, x.dtype)


@pytest.mark.parametrize(("form", "activation"), [("NVFP4", "silu"), ("int8", None)])
def test_one_token_takes_in_the_norm_and_the_activation(backend, dtype, form, activation):
    matrix = matrix_of(form, 10, 1100, device=backend.device)
    x, residual = backend.random(2, 1, 1100, dtype=dtype, scale=3)
    arguments = (x, backend.random(1100, dtype=dtype), 1e-5, residual, activation)
    expected = reference.linear_after_norm(*arguments, matrix.dequantize().to(dtype), None)
    product = backend.ops.prepare_quantized_linear([matrix], dtype, None, False)
    assert [tokens for tokens in (0, 1, 2) if product.fuses(tokens, gated=True)] == [1]
    assert worst_error(product.after_norm(*arguments), expected) <= TOLERANCES[dtype]


def test_the_first_step_down_only_widens(backend):
    matrix, x = matrix_of("fp8", 16, 64, device=backend.device), backend.random(1, 64)
    ops = TritonOps(3, pipelined=False)
    product = ops.prepare_quantized_linear([matrix], x.dtype, None, False)
    assert not product.fuses(1, gated=False)
    with mock.patch.object(quantized_linear, "widen", wraps=quantized_linear.widen) as widen:
        assert_near(product(x), x @ matrix.dequantize().T, x.dtype)
    widen.assert_called_once()


def fake_scaled_mm(a, b, scale_a, scale_b, out_dtype):
    """A fake of CUDA's `torch._scaled_mm`, which demands the same layouts as PyTorch's source."""
    (tokens, inputs), outputs = a.shape, b.shape[1]
    assert a.dtype == b.dtype == torch.float8_e4m3fn and inputs % 16 == outputs % 16 == 0
    assert a.is_contiguous() and b.T.is_contiguous()
    assert scale_a.dtype == scale_b.dtype == torch.float32
    groups = scale_a.shape[1]
    assert (scale_a.shape, scale_b.shape) == ((tokens, groups), (groups, outputs))
    assert scale_a.T.is_contiguous() and scale_b.is_contiguous()
    assert groups == 1 or (groups * 128 == inputs and tokens % 4 == 0)
    a = a.float() * scale_a.repeat_interleave(inputs // groups, 1)
    return (a @ (b.float() * scale_b.repeat_interleave(inputs // groups, 0))).to(out_dtype)


@pytest.mark.parametrize(
    ("form", "inputs", "slack"),
    [("W8A8", 200, 0.015), ("fp8", 200, 0.05), ("fp8-block", 384, 0.05)],
)
def test_rounded_inputs_through_pytorchs_products(backend, monkeypatch, form, inputs, slack):
    ops, dtype = backend.ops, torch.float16
    if backend.name == "interpreter":
        ops = TritonOps(3, capability=90)
        monkeypatch.setattr(torch, "_scaled_mm", fake_scaled_mm)
    matrix, bias = (
        matrix_of(form, 48, inputs, device=backend.device),
        backend.random(48, dtype=dtype),
    )
    if "rounded" not in (choice := choice_of(ops, matrix, dtype, 17)).candidates:
        assert backend.name == "cuda"
        pytest.skip("this card has no such product")
    ops.choices[choice] = "rounded"
    product = ops.prepare_quantized_linear([matrix], dtype, bias, False)
    sizes = torch.logspace(-2, 2, 17, device=backend.device)[:, None]
    x = (backend.random(17, inputs) * sizes).to(dtype)
    assert_near(product(x), x.float() @ matrix.dequantize().T + bias, dtype, slack)

    # No rounding changes these. A broken token, such as one that pads a graph, stays so and alone.
    x = (x.sign() * sizes).to(dtype)
    x[0], x[1, 5] = 0, torch.nan
    out, expected = product(x), x.float() @ matrix.dequantize().T + bias
    assert not out[1].isfinite().any()
    assert_near(out[[0, *range(2, 17)]], expected[[0, *range(2, 17)]], dtype)


def test_each_group_of_inputs_has_its_own_scale(backend):
    if not (backend.name == "interpreter" or backend.ops.choices.converts_float8):
        pytest.skip("this card has no FP8")
    x = backend.random(3, 256, dtype=torch.float16)
    x[:, 128:] *= 1000
    _, scales = round_inputs(x, pack(matrix_of("fp8-block", 1, 256, device=backend.device), True))
    torch.testing.assert_close(scales[:, :3].T, x.view(3, 2, 128).abs().amax(2).float() / 448)


def test_inputs_are_rounded_only_where_the_checkpoint_and_the_card_allow(backend):
    def rounding(capability, rows=32, dtype=torch.bfloat16):
        return [name for name in FORMS if can_round(FORMS[name], rows, 256, dtype, capability)]

    assert rounding(80) == ["W8A8"]
    assert rounding(89) == rounding(120) == ["W8A8", "fp8"]
    assert rounding(90) == ["W8A8", "fp8", "fp8-block"]
    assert rounding(90, rows=40) == rounding(90, dtype=torch.float32) == []


def check_experts(backend, pairs, tokens, options=PLAIN, dtype=torch.float16):
    """They are experts 1 and 2 of three."""
    gate_up, down = (
        torch.stack([matrix.dequantize() for matrix in matrices]).to(dtype)
        for matrices in zip(*pairs, strict=True)
    )
    weights, ids = backend.random(tokens, 3).softmax(-1).topk(2)
    x = backend.random(tokens, down.shape[1], dtype=dtype)
    experts = backend.ops.prepare_quantized_experts(iter(pairs), 2, dtype, 1, options)
    expected = reference.experts(x, ids, weights, gate_up, down, 1, options)
    assert_near(experts(x, ids, weights), expected, dtype)


def two_experts(backend, form, hidden=72, width=40):
    sizes = [(2 * width, hidden), (hidden, width)]
    return [[matrix_of(form, *size, seed, backend.device) for size in sizes] for seed in range(2)]


@pytest.mark.parametrize("form", EVERY_FORM)
def test_experts_of_every_form(backend, form):
    dtype = torch.float16 if backend.name == "interpreter" else torch.bfloat16
    check_experts(backend, two_experts(backend, form, 40, 20), 3, dtype=dtype)


@pytest.mark.slow
def test_experts_with_many_tokens_biases_and_a_clamp(backend, dtype):
    biases = {
        name: backend.random(2, size, dtype=dtype)
        for name, size in [("gate_up_bias", 80), ("down_bias", 136)]
    }
    options = ExpertOptions(activation=Clamp(1.702, 0.7), **biases)
    check_experts(backend, two_experts(backend, "MXFP4", 136), 150, options, dtype)


def test_only_some_experts_have_an_order(backend):
    pairs = two_experts(backend, "AWQ", 40, 20)
    pairs[1][0] = matrix_of("AWQ", 40, 40, 7, backend.device, shuffled=True)
    check_experts(backend, pairs, 3)


def test_an_expert_that_no_token_chose_is_not_read(backend):
    pairs = two_experts(backend, "Q4_0", 32, 32)
    pairs[0] = [replace(each, scales=each.scales * torch.nan) for each in pairs[0]]
    experts = backend.ops.prepare_quantized_experts(pairs, 2, torch.float32, 0, PLAIN)
    ones = torch.ones(2, 1, device=backend.device)
    assert experts(backend.random(2, 32), ones.int(), ones).isfinite().all()


def test_weights_take_about_their_size_in_the_file(backend):
    for form, bits in FILE_BITS.items():
        rows = take_rows(matrix_of(form, 8, 2880, device=backend.device), slice(4))
        held = [each for each in pack(rows, False).planes if isinstance(each, torch.Tensor)]
        assert sum(each.untyped_storage().nbytes() for each in held) <= 1.15 * 4 * 2880 * bits / 8
