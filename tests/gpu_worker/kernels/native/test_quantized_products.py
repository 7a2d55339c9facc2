"""The native quantised kernels against a float64 product of the activations as they round them."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import ExpertOptions, RoutingSpec
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.native.quantized import rounded_inputs
from gpu_worker.kernels.quantized import Form
from tests.support.forms import FILE_BITS, FORMS, matrix_of
from tests.support.native_builds import ARM_DOT, BUILDS, native_ops

# With these, which no checkpoint is known to use, every loop of the kernel is tested.
RARE = {
    "int4 by 16": Form(element="int4", group=16),
    "int4 by 16, zeros": Form(element="int4", group=16, zeros=True),
    "int6 by 96, offsets": Form(element="int6", group=96, offsets=True),
    "int8 by 16": Form(element="int8", group=16),
    "int8 by 16, offsets": Form(element="int8", group=16, offsets=True),
}
every_form = pytest.mark.parametrize("form", [*FORMS.values(), *RARE.values()], ids=[*FORMS, *RARE])


@pytest.fixture(scope="module", params=[*BUILDS, ARM_DOT])
def ops(request, tmp_path_factory):
    with native_ops(request.param, tmp_path_factory) as built:
        yield built


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def linear_of(ops, *parts, bias=None):
    return ops.prepare_quantized_linear(parts, torch.float32, bias, True)


def assert_product(actual, x, matrix):
    """To within a few roundings in float32 of the sum of the terms' sizes."""
    x, weight = rounded_inputs(matrix, x).double(), matrix.dequantize().double()
    bound = 5e-7 * x.abs().sum(1, keepdim=True) * weight.abs().max()
    assert actual.shape == (len(x), len(weight))
    assert ((actual - x @ weight.T).abs() <= bound).all()


@every_form
def test_a_product_has_the_same_bits_in_any_batch(ops, form):
    for outputs, inputs in [(1, 1), (37, 301), (64, 512)]:
        matrix = matrix_of(form, outputs, inputs)
        x = torch.full((101, inputs + 2), torch.nan)[:, 1:-1].normal_()
        x[::3, ::50] *= 1000
        linear = linear_of(ops, matrix)
        everything = linear(x)
        assert_product(everything, x, matrix)
        for rows in (0, 1, 2, 7):
            assert torch.equal(linear(x[5 : 5 + rows]), everything[5 : 5 + rows])


@every_form
def test_no_sum_overflows_at_the_ends_of_the_range(ops, form):
    matrix, top = matrix_of(form, 8, 64), 0x7E if form.element == "fp8" else (1 << form.bits) - 1
    ends = torch.tensor([0, top, top // 2, top - top // 2], dtype=torch.uint8)
    matrix.codes[:4] = matrix.codes[4:] = ends[:, None]
    if form.zeros:
        matrix.zeros[:4], matrix.zeros[4:] = 0, top
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]]).tile(1, 16)
    linear = linear_of(ops, matrix)
    assert_product(linear(x), x, matrix)
    assert_product(linear(x[:1]), x[:1], matrix)


@every_form
def test_zeros_stay_zero_and_what_is_not_finite_stays_so_in_its_own_row(ops, form):
    matrix, x = matrix_of(form, 19, 100), torch.randn(7, 100)
    x[0], x[1], x[2] = 0, x[1] * 1e-42, x[2] * 1e30
    x[3, 40], x[4, 99], x[5, 0] = torch.nan, torch.inf, -torch.inf
    out = linear_of(ops, matrix)(x)
    assert not out[0].any()
    assert out[1].abs().max() < 1e-37
    assert out[3].isnan().all()
    assert not out[4:6].isfinite().any()
    assert_product(out[[2, 6]], x[[2, 6]], matrix)


def test_an_outlier_costs_precision_only_in_its_own_run():
    x = torch.randn(3, 96)
    x[:, 40] = 1e4
    errors = (rounded_inputs(matrix_of("int8", 1, 96), x) - x).abs()
    assert errors[:, :32].max() < 0.02 > errors[:, 64:].max()
    assert torch.equal(rounded_inputs(matrix_of("fp8", 1, 96), x), x)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_among_fp8_weights_reaches_its_output(ops, code):
    matrix = matrix_of("fp8-block", 20, 200)
    matrix.codes[17, 150] = code
    broken = linear_of(ops, matrix)(torch.randn(2, 200)).isnan()
    assert broken.nonzero().tolist() == [[0, 17], [1, 17]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_parts_of_any_forms_and_orders_stand_side_by_side(ops, dtype):
    parts = [
        matrix_of("Q4_K", 21, 300),
        matrix_of("AWQ", 33, 300, shuffled=True),
        matrix_of("fp8-block", 5, 400, shard=range(70, 370)),
        matrix_of("Q6_K", 16, 700, shard=range(250, 550)),
    ]
    floats, x, bias = torch.randn(9, 300).to(dtype), torch.randn(6, 300).to(dtype), torch.randn(84)
    joined = linear_of(ops, *parts, floats)(x)
    *outs, last = joined.split([21, 33, 5, 16, 9], dim=1)
    for out, part in zip(outs, parts, strict=True):
        assert_product(out, x, part)
    torch.testing.assert_close(last, x.float() @ floats.float().T, rtol=0, atol=1e-4)
    narrow = ops.prepare_quantized_linear([*parts, floats], dtype, bias, False)
    assert torch.equal(narrow(x), (joined + bias).to(dtype))
    with pytest.raises(ValueError, match=r"takes \[tokens, 300\]"):
        narrow(x[:, 1:])


@every_form
def test_a_table_gives_exactly_its_rows(ops, form):
    matrix, x = matrix_of(form, 37, 301), torch.randn(3, 301)
    table = ops.prepare_quantized_table(matrix, torch.float32)
    ids = torch.arange(41, dtype=torch.int32)
    assert torch.equal(table.embed(ids, 2), reference.embed(matrix.dequantize(), ids, 2))
    assert_product(table.project(x), x, matrix)


@pytest.mark.parametrize(("inward", "outward"), [("AWQ", "MXFP4"), ("fp8-block", "Q6_K")])
def test_experts_are_their_linear_layers(ops, inward, outward):
    pairs = [
        (matrix_of(inward, 2 * 40, 70, seed, shuffled=seed == 1), matrix_of(outward, 70, 40, seed))
        for seed in range(3)
    ]
    biases = {"gate_up_bias": torch.randn(3, 80), "down_bias": torch.randn(3, 70)}
    options = ExpertOptions(activation="silu", **biases)
    experts = ops.prepare_quantized_experts(iter(pairs), 3, torch.float32, 1, options)
    x = torch.randn(230, 70)
    ids, weights = ops.route(torch.rand(230, 4), RoutingSpec(top_k=2))
    expected = torch.zeros_like(x)
    for local, (gate_up, down) in enumerate(pairs):
        first, second = options.biases(local)
        inner = ops.act_and_mul(*linear_of(ops, gate_up, bias=first)(x).chunk(2, dim=1), "silu")
        shares = (weights * (ids == 1 + local)).sum(1, keepdim=True)
        expected += shares * linear_of(ops, down, bias=second)(inner)
    out = experts(x, ids, weights)
    torch.testing.assert_close(out, expected)
    assert torch.equal(experts(x[-1:], ids[-1:], weights[-1:]), out[-1:])


@pytest.mark.parametrize("name", FILE_BITS)
def test_packed_weights_take_little_more_than_their_file(ops, name):
    [packed] = linear_of(ops, matrix_of(name, 64, 1024)).weights
    size = sum(each.nbytes for each in (packed["panels"], packed["scales"]) if each is not None)
    assert 1 <= size * 8 / (64 * 1024) / FILE_BITS[name] <= (1.12 if "FP4" in name else 1.04)


def test_strides_change_nothing(ops):
    matrix, x = matrix_of("Q5_K", 20, 300), torch.randn(2, 300)
    strided = matrix.map_rows(lambda tensor: tensor.T.contiguous().T)
    assert torch.equal(linear_of(ops, strided)(x), linear_of(ops, matrix)(x))


def test_a_form_with_no_product_is_refused():
    matrix = replace(matrix_of("Q5_0", 1, 16), form=Form(element="int5", group=16))
    with pytest.raises(ValueError, match=r"no product for .*int5"):
        linear_of(NativeOps.build(threads=1), matrix)


def test_arrays_that_do_not_fit_their_form_are_not_read():
    ops, matrix = NativeOps.build(threads=1), matrix_of("AWQ", 3, 200)
    for wrong in ({"scales": matrix.scales[:, 1:]}, {"zeros": None}, {"zeros": matrix.zeros.int()}):
        with pytest.raises(ValueError, match=f"The {next(iter(wrong))} of a matrix of int4"):
            linear_of(ops, replace(matrix, **wrong))
