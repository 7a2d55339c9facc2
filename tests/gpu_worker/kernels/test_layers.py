import pytest
import torch
import torch.nn.functional as F

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import HeadNorm, KVCache
from tests.support.paged import contents, make_batch, make_cache


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("hidden", [64, 576])
def test_rms_norm_matches_the_reference(backend, dtype, hidden, with_residual):
    x, weight = backend.random(3, hidden, dtype=dtype), backend.random(hidden, dtype=dtype)
    residual = backend.random(3, hidden, dtype=dtype) if with_residual else None
    expected = reference.rms_norm(x.clone(), weight, 1e-2, residual)
    for got, want in zip(backend.ops.rms_norm(x, weight, 1e-2, residual), expected, strict=True):
        backend.assert_close(got, want)


def test_rms_norm_of_values_whose_squares_overflow_float16(backend):
    x = backend.random(2, 64, dtype=torch.float16, scale=3000)
    weight = torch.ones_like(x[0])
    out, _ = backend.ops.rms_norm(x, weight, 1e-6)
    backend.assert_close(out, reference.rms_norm(x, weight, 1e-6)[0])


def test_a_short_weight_norms_each_run_apart(backend, dtype):
    x, weight = backend.random(3, 4 * 20, dtype=dtype), backend.random(20, dtype=dtype)
    expected = F.rms_norm(x.view(3, 4, 20).float(), [20], weight.float(), 1e-2).to(dtype)
    backend.assert_close(backend.ops.rms_norm(x, weight, 1e-2)[0], expected.view(3, 80))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"], indirect=True
)
def test_a_float32_weight_near_one_is_not_rounded_before_it_multiplies(backend, dtype):
    x = backend.random(4, 256, dtype=dtype)
    weight = 1 + backend.random(256, scale=torch.finfo(dtype).eps / 3)
    exact = F.rms_norm(x.double(), [256], weight.double(), 1e-6).to(dtype)
    assert (backend.ops.rms_norm(x, weight, 1e-6)[0] != exact).float().mean() < 0.01


def test_sum_squares_weighs_each_run_of_columns(backend, dtype):
    x = backend.random(3, 2400, dtype=dtype)[:, 8:]
    expected = [x[:, :2100].double().square().mean(1), x[:, 2100:2170].double().square().sum(1)]
    sums = backend.ops.sum_squares(x, (2100, 70), (1 / 2100, 1))
    backend.assert_close(sums, torch.stack(expected, dim=1).float())


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize(("gates", "width"), [(5, 5), (1536, 1536), (1, 37)])
def test_a_gated_activation_matches_the_reference(backend, dtype, activation, gates, width):
    both = backend.random(3, gates + width, dtype=dtype, scale=2)
    both[:2, 0] = torch.tensor([-200, 200])
    gate, x = both.split([gates, width], dim=1)
    expected = reference.act_and_mul(gate.double(), x.double(), activation).to(dtype)
    backend.assert_close(backend.ops.act_and_mul(gate, x, activation), expected)


def test_soft_cap_works_in_place_and_keeps_nan(backend):
    x = backend.random(2, 1100, scale=20)
    x[0, :3] = torch.tensor([torch.nan, 1e30, -1e30])
    expected = torch.tanh(x / 30) * 30
    assert backend.ops.soft_cap(x, 30) is x
    torch.testing.assert_close(x, expected, atol=2e-5, rtol=0, equal_nan=True)


def caches(backend, kv_heads, dim, dtype):
    cache = make_cache(backend.ops, 9, 4, kv_heads, dim, dtype, backend.device)
    return cache, KVCache(cache.keys.normal_().clone(), cache.values.normal_().clone())


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (15, 5, 80), (1, 1, 256)])
def test_rope_and_store_matches_the_reference(backend, dtype, heads, kv_heads, dim, normed):
    batch = make_batch([(1, 9), (1, 0)], [(4, 6)], block_size=4, device=backend.device)
    cache, expected_cache = caches(backend, kv_heads, dim, dtype)
    qkv = backend.random(6, (heads + 2 * kv_heads) * dim, dtype=dtype)
    angles = backend.random(9, dim // 2, scale=3)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    weights = [backend.random(dim, dtype=dtype) for _ in range(2)]
    norm = HeadNorm(*weights, eps=1e-2) if normed else None

    expected = reference.rope_and_store(qkv, cos_sin, expected_cache, batch, norm)
    backend.assert_close(backend.ops.rope_and_store(qkv, cos_sin, cache, batch, norm), expected)
    backend.assert_close(cache.keys, expected_cache.keys)
    assert torch.equal(cache.values, expected_cache.values)


ROPE_OPTIONS = {
    "partial": {"turned": 12},
    "spread": {"turned": 12, "spread": True, "norm": "head", "values": True, "parts": "qk"},
    "normed values": {"norm": "head", "values": True},
    "keys as values": {"norm": "head", "values": True, "parts": "qk", "dim": 512},
    "keys as values without a norm": {"parts": "qk"},
    "queries alone": {"norm": "head", "parts": "q"},
    "scaled queries": {"scales": True},
    "a norm over all heads": {"norm": "projection", "turned": 20},
}


@pytest.mark.parametrize("name", ROPE_OPTIONS)
def test_each_option_of_rope_matches_the_reference(backend, dtype, name):
    option = ROPE_OPTIONS[name].get
    dim, parts = option("dim", 40), option("parts", "qkv")
    batch = make_batch([(1, 9), (1, 0)], [(4, 6)], block_size=4, device=backend.device)
    cache, expected_cache = caches(backend, 2, dim, dtype)
    width = (4 + 2 * len(parts)) * dim
    qkv = backend.random(6, width + 24, dtype=dtype)[:, :width]
    angles = backend.random(9, option("turned", dim) // 2, scale=3)
    cos_sin, norm = torch.cat((angles.cos(), angles.sin()), dim=1), None
    if option("norm") == "head":
        key_weight = None if parts == "q" else backend.random(dim)
        norm = HeadNorm(backend.random(dim), key_weight, 1e-2, option("values", False))
    elif option("norm"):
        weights = backend.random(6 * dim, dtype=dtype), backend.random(2 * dim, dtype=dtype)
        norm = HeadNorm(*weights, 1e-2, mean_squares=1 + backend.random(6, 2).abs())
    rest = (batch, norm, parts, backend.random(9) if option("scales") else None)
    rest += (option("spread", False),)

    expected = reference.rope_and_store(qkv, cos_sin, expected_cache, *rest)
    backend.assert_close(backend.ops.rope_and_store(qkv, cos_sin, cache, *rest), expected)
    backend.assert_close(contents(cache), contents(expected_cache))


def test_store_takes_any_strides(backend, dtype):
    batch = make_batch([(1, 9), (1, 0)], [(4, 6)], block_size=4, device=backend.device)
    cache, expected = caches(backend, 3, 80, dtype)
    keys = backend.random(3, 6, 80, dtype=dtype).transpose(0, 1)
    values = backend.random(6, 3, 160, dtype=dtype)[..., ::2]
    backend.ops.store(keys, values, cache, batch)
    reference.store(keys, values, expected, batch)
    assert torch.equal(contents(cache), contents(expected))


def test_padding_tokens_change_no_slot(backend):
    batch = make_batch([(1, 0), (1, 0)], spare_tokens=1, block_size=4, device=backend.device)
    cache, before = caches(backend, 2, 16, torch.float32)
    backend.ops.rope_and_store(backend.random(3, 6 * 16), backend.random(1, 16), cache, batch)
    backend.ops.store(backend.random(3, 2, 16), backend.random(3, 2, 16), cache, batch)
    assert torch.equal(contents(cache), contents(before))


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 37, 1100), (1, 99, 24), (19, 70, 96)])
def test_linear_matches_pytorch_and_leaves_its_weight_alone(
    backend, dtype, rows, outputs, inputs, with_bias
):
    weight = backend.random(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias = backend.random(outputs, dtype=dtype) if with_bias else None
    x = backend.random(rows, 2 * inputs, dtype=dtype)[:, inputs:]
    before = weight.clone()
    out = backend.ops.prepare_linear(weight, bias)(x)
    wide_bias = bias.double() if with_bias else None
    backend.assert_close(out, F.linear(x.double(), weight.double(), wide_bias).to(dtype))
    assert torch.equal(weight, before)  # it may be the embedding too
