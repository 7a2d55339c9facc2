"""Every native kernel against the reference on odd sizes, in every build that can run here."""

import random
from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.moe import Clamp, ExpertOptions, RoutingSpec
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm, LatentRope
from gpu_worker.selfcheck.delta_net_cases import Run
from gpu_worker.selfcheck.kernels import check_kernel
from tests.support import kv_float8
from tests.support.delta_net import SHAPE, Session
from tests.support.driving import step_shapes
from tests.support.kernel_backend import TOLERANCES
from tests.support.latents import latent_inputs, make_latent_cache
from tests.support.lora_kernels import Slots, assert_adds_adapters
from tests.support.native_builds import BUILDS, native_ops
from tests.support.paged import FAR_BLOCK, make_batch, make_metadata
from tests.support.routers import ROUTERS, assert_routes_match, routing_inputs


@pytest.fixture(scope="module", params=BUILDS)
def ops(request, tmp_path_factory):
    with native_ops(request.param, tmp_path_factory) as built:
        yield built


@pytest.fixture(params=TOLERANCES, ids=["f32", "f16", "bf16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def noise(*shape, dtype, scale=1.0):
    """Rows with NaN on either side."""
    padded = torch.full((*shape[:-1], shape[-1] + 4), torch.nan, dtype=dtype)
    return padded[..., 1:-3].copy_(torch.randn(shape) * scale)


def assert_close(actual, expected, dtype=None):
    tolerance = TOLERANCES[dtype or expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def nan_cache(ops, batch, kv_heads, dim, dtype, block_size):
    blocks, width = (
        int((batch.block_tables != FAR_BLOCK).sum()) + 2,
        2 * kv_heads * dim * block_size,
    )
    pool = torch.full((blocks, dim + width), torch.nan, dtype=dtype)
    return ops.view_cache(pool[:, dim:], block_size, kv_heads, dim)


def fill_visible(cache, batch, window):
    """Writes what some token of the batch sees, and spoils the block table behind that."""
    size, lens = cache.block_size, batch.query_start_loc.diff().tolist()
    for table, context, new in zip(batch.block_tables, batch.seq_lens.tolist(), lens, strict=True):
        first = max(context - new + 1 - (window or context), 0)
        seen = torch.arange(first, context)
        for stored in (cache.keys, cache.values):
            values = torch.randn(len(seen), cache.kv_heads, cache.head_dim)
            stored[table[seen // size], :, seen % size] = values.to(stored.dtype)
        table[: first // size] = FAR_BLOCK


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 45), (67, 130), (9, 2101)])
def test_linear_matches_the_reference_with_the_same_bits_in_any_batch(ops, dtype, outputs, inputs):
    weight = noise(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    bias, x = noise(outputs, dtype=dtype), noise(61, inputs, dtype=dtype)
    linear = ops.prepare_linear(weight, bias)
    everything = linear(x)
    assert_close(everything, reference.linear(x, weight, bias))
    for rows in range(14):
        assert torch.equal(linear(x[5 : 5 + rows]), everything[5 : 5 + rows])


@pytest.mark.parametrize(
    ("stored", "size"), [(torch.bfloat16, 2), (torch.float16, 2), (torch.float32, 4)], ids=str
)
def test_float32_weights_are_kept_as_narrow_as_is_exact(ops, stored, size):
    weight = torch.randn(64, 96).to(stored).float()
    weight[0, :2] = torch.tensor([2.0**-24, 65280])  # float16's least, and near its most
    linear = ops.prepare_linear(weight)
    assert len(linear.weight["panels"]) == size * weight.numel()
    assert torch.equal(linear(torch.eye(96)), weight.T)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 45), (9, 4101)])
def test_float32_rows_lose_nothing_on_bfloat16_weights(ops, outputs, inputs):
    """The default for most checkpoints, and the case in which AMX splits each value in three."""
    torch.manual_seed(0)
    weight = noise(outputs, inputs, dtype=torch.bfloat16, scale=inputs**-0.5).float()
    x, linear = noise(75, inputs, dtype=torch.float32), ops.prepare_linear(weight)
    everything = linear(x)
    assert_close(everything, (x.double() @ weight.double().T).float())
    for rows in (1, 5, 6, 10, 11, 16, 17, 32, 33):
        assert torch.equal(linear(x[5 : 5 + rows]), everything[5 : 5 + rows])
    assert torch.equal(ops.prepare_linear(torch.eye(outputs, inputs))(x), x[:, :outputs])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 101), (64, 96)])
def test_weights_rounded_to_8_bits_give_the_rounded_product(ops, dtype, outputs, inputs):
    weight = noise(outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    weight[1::9] = 0
    bias, x = noise(outputs, dtype=dtype), noise(27, inputs, dtype=dtype)
    steps = weight.float().abs().amax(1, keepdim=True) / 127
    rounded = (weight.float() / steps).nan_to_num().round() * steps
    linear = ops.rounding_weights().prepare_linear(weight, bias)
    x = x.sign()  # which rounding to 8 bits does not change
    assert_close(linear(x), reference.linear(x, rounded, bias))
    assert torch.equal(linear(x[3:4]), linear(x)[3:4])
    assert len(linear.weight["panels"]) < 0.6 * len(ops.prepare_linear(weight).weight["panels"])


def test_one_inexact_weight_keeps_the_matrix_wide(ops):
    weight = torch.ones(300, 70)
    weight[-1, -1] += 2**-20
    assert torch.equal(ops.prepare_linear(weight)(torch.eye(70)), weight.T)


def test_a_wide_product_is_not_rounded(ops, dtype):
    weight, x = noise(35, 50, dtype=dtype), noise(3, 50, dtype=dtype)
    assert_close(ops.prepare_linear(weight, wide=True)(x), x.float() @ weight.float().T)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_round_as_pytorch_does(ops, narrow):
    every = torch.arange(-(2**15), 2**15).short().view(narrow).view(256, 256)
    if narrow == torch.bfloat16:  # AVX-512 takes its subnormals, below 1e-38, for zero
        every = every.masked_fill(every.abs() < 2.0**-125, 0)
    for factor in (1, 0.75, 1.5):
        scaled, expected = ops.scale(every.clone(), factor), (every.float() * factor).to(narrow)
        torch.testing.assert_close(scaled, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 19, 4099])
def test_norms_activations_and_embedding_match_the_reference(ops, dtype, width):
    x, y, weight = (noise(*shape, width, dtype=dtype) for shape in [(7,), (7,), ()])
    for residual in (None, y):
        expected = reference.rms_norm(x, weight, 0.01, residual)
        for pair in zip(ops.rms_norm(x, weight, 0.01, residual), expected, strict=True):
            assert_close(*pair)
    gate_up = noise(7, 2 * width, dtype=dtype, scale=5)
    gate_up[:2, 0] = torch.tensor([-200, 200])
    for activation in reference.ACTIVATIONS:
        arguments = (*gate_up.chunk(2, dim=1), activation)
        assert_close(ops.act_and_mul(*arguments), reference.act_and_mul(*arguments))
    assert_close(ops.soft_cap(gate_up.clone(), 3), reference.soft_cap(gate_up, 3))
    assert torch.equal(ops.add(x, y), x + y)
    ids = torch.tensor([2, 3, 9, 10, 5], dtype=torch.int32)
    assert torch.equal(ops.embed(x, ids, 3), reference.embed(x, ids, 3))


@pytest.mark.parametrize("router", ROUTERS)
def test_routing_matches_the_reference(ops, dtype, router):
    logits, spec = routing_inputs(router, 13, dtype)
    assert_routes_match(ops.route(logits, spec), reference.route(logits, spec))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", Clamp(1.702, 0.7)], ids=str)
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 1, 1), (13, 19, 3), (1030, 3, 2)])
def test_experts_match_the_reference(ops, dtype, tokens, count, top_k, activation):
    ids, weights = ops.route(torch.rand(tokens, count), RoutingSpec(top_k=top_k))
    first, x = count // 3, noise(tokens, 21, dtype=dtype)
    gate_up = noise(count - first, 2 * 11, 21, dtype=dtype, scale=0.2)
    down = noise(count - first, 21, 11, dtype=dtype, scale=0.3)
    options = ExpertOptions(activation=activation)
    if isinstance(activation, Clamp):
        options = replace(options, gate_up_bias=gate_up[..., 0] * 2, down_bias=down[..., 0] * 2)
    experts = ops.prepare_experts(gate_up, down, first, options)
    out = experts(x, ids, weights)
    # On AMX, PyTorch's own product reads the NaN beside a row of odd length.
    expected = reference.experts(x.contiguous(), ids, weights, gate_up, down, first, options)
    assert_close(out, expected)
    assert torch.equal(experts(x[-1:], ids[-1:], weights[-1:]), out[-1:])


@pytest.mark.parametrize(
    ("dim", "turned", "block_size", "normed", "parts"),
    [(2, 2, 1, False, "qkv"), (38, 22, 4, True, "qkv"), (38, 22, 4, True, "qk")],
)
def test_rope_and_store_matches_the_reference(ops, dtype, dim, turned, block_size, normed, parts):
    batch = make_batch([(1, 9), (1, 0)], [(5, 7)], block_size=block_size)
    cache, expected_cache = (nan_cache(ops, batch, 3, dim, dtype, block_size) for _ in range(2))
    qkv, cos_sin = noise(7, 15 * dim, dtype=dtype), torch.randn(9, turned).clamp(-1, 1)
    norm = HeadNorm(*noise(2, dim, dtype=dtype), eps=0.01, values=parts == "qk") if normed else None
    rest = (batch, norm, parts, torch.rand(9) if parts == "qk" else None, parts == "qk")
    expected = reference.rope_and_store(qkv.contiguous(), cos_sin, expected_cache, *rest)
    assert_close(ops.rope_and_store(qkv, cos_sin, cache, *rest), expected)
    assert_close(cache.keys, expected_cache.keys)
    assert_close(cache.values, expected_cache.values)


@pytest.mark.parametrize("case", range(12))
def test_attention_matches_the_reference_with_the_same_bits_alone(ops, dtype, case):
    pick = random.Random(case).choice
    dim, block_size = [2, 22, 64, 80][case % 4], [1, 2, 8, 16, 32, 256][case % 6]
    kv_heads, group = pick([1, 2]), pick([1, 3, 7])
    spec = AttentionSpec(dim**-0.5, pick([None, None, 1, 38, 141]), pick([None, 3.0]))
    if case % 3 == 1:
        spec = replace(spec, sinks=3 * torch.randn(kv_heads * group))
    decodes, prefills = [(1, 1), (3, 129), (1, 0), (1, 301)], [(7, 7), (41, 270)]
    batch = make_batch(decodes, prefills, block_size=block_size)
    cache = nan_cache(ops, batch, kv_heads, dim, dtype, block_size)
    fill_visible(cache, batch, spec.window)
    queries = noise(54, kv_heads * group * dim, dtype=dtype).unflatten(1, (-1, dim))
    out = ops.attention(queries, cache, batch, spec)
    assert out.isfinite().all()
    assert_close(out, reference.attention(queries, cache, batch, spec))

    # Alone, a token's chunks are divided among the threads, and it must get the same bits.
    for behind in (0, 13, 14, 40):
        token = slice(53 - behind, 54 - behind)
        alone = replace(make_batch([(1, 270 - behind)]), block_tables=batch.block_tables[-1:])
        assert torch.equal(ops.attention(queries[token], cache, alone, spec), out[token])


@pytest.mark.parametrize(
    ("heads", "latent_dim", "rope_dim", "block_size"),
    [(3, 22, 2, 1), (5, 7, 6, 256), (48, 64, 6, 8)],
)
def test_latent_attention_matches_the_reference_with_the_same_bits_alone(
    ops, dtype, heads, latent_dim, rope_dim, block_size
):
    batch = make_batch([(1, 1), (3, 129), (1, 0)], [(15, 270)], block_size=block_size)
    inputs = latent_inputs(ops, batch, heads, latent_dim, rope_dim, dtype, block_size)
    absorbed, turned, cache, _, scale = inputs
    out = ops.latent_attention(*inputs)
    assert out.isfinite().all()
    assert_close(out, reference.latent_attention(*inputs))
    for behind in (0, 13, 14):
        token = slice(19 - behind, 20 - behind)
        alone = replace(make_batch([(1, 270 - behind)]), block_tables=batch.block_tables[-1:])
        own = ops.latent_attention(absorbed[token], turned[token], cache, alone, scale)
        assert torch.equal(own, out[token])


@pytest.mark.parametrize("interleaved", [False, True])
def test_latent_rope_and_head_products_match_the_reference(ops, dtype, interleaved):
    batch = make_batch([(1, 9), (1, 0)], [(5, 7)], block_size=4)
    cache, twin = (make_latent_cache(ops, 7, 4, 19, 22, dtype) for _ in range(2))
    queries, compressed = noise(7, 3, 22, dtype=dtype), noise(7, 41, dtype=dtype)
    rope = LatentRope(noise(19, dtype=dtype), 0.01, torch.randn(9, 22).clamp(-1, 1), interleaved)
    expected = reference.latent_rope_and_store(queries, compressed, rope, twin, batch)
    assert_close(ops.latent_rope_and_store(queries, compressed, rope, cache, batch), expected)
    assert_close(cache.keys, twin.keys)
    weight = noise(3, 37, 22, dtype=dtype, scale=0.2)
    assert_close(ops.prepare_head_linear(weight)(queries), reference.head_linear(queries, weight))


@pytest.mark.parametrize("kv_dtype", kv_float8.FLOAT8.values(), ids=kv_float8.FLOAT8)
def test_float8_converts_as_pytorch_does(ops, kv_dtype):
    kv_float8.assert_rounds_as_pytorch(ops, kv_dtype)
    for heads in (1, 7):  # read in place, and from a copy
        kv_float8.assert_reads_every_byte(ops, kv_dtype, torch.float32, heads=heads)


@pytest.mark.parametrize(
    ("kind", "dims", "block_size"),
    [("e4m3", [64], 16), ("e4m3", [22], 2), ("e5m2", [80], 256), ("e4m3", [32, 6], 8)],
)
def test_attention_over_float8_is_that_over_the_widened_cache(ops, dtype, kind, dims, block_size):
    """With two `dims` it is latent."""
    batch = make_batch([(1, 1), (3, 129), (1, 0)], [(15, 270)], block_size=block_size)
    types = dtype, kv_float8.FLOAT8[kind]
    if len(dims) == 2:
        attend = ops.latent_attention
        inputs, expected = kv_float8.latent_and_expected(ops, batch, 3, dims, *types, block_size)
    else:
        attend, rest = ops.attention, (*dims, *types, AttentionSpec(0.2, 141), block_size)
        inputs, expected = kv_float8.attention_and_expected(ops, batch, (6, 2), *rest)
    *queries, cache, _, scoring = inputs
    out = attend(*inputs)
    assert_close(out, expected)
    for behind in (0, 14):
        token = slice(19 - behind, 20 - behind)
        alone = replace(make_batch([(1, 270 - behind)]), block_tables=batch.block_tables[-1:])
        own = attend(*(each[token] for each in queries), cache, alone, scoring)
        assert torch.equal(own, out[token])


def test_a_delta_nets_bits_depend_on_no_chunking_batch_or_drafts(ops, dtype):
    alone = Session(ops, dtype=dtype, shape=replace(SHAPE, lag=0))
    text = alone.tokens(90)
    whole = alone.run(text, [Run(0, 0, 90)])
    alone.check(Run(0, 0, 90), text, whole)

    crowd, rng, done = Session(ops, dtype=dtype), random.Random(0), 0
    while done < len(text):
        own, wrong = text[done : done + rng.choice([1, 1, 3, 40])], rng.randint(0, SHAPE.lag)
        runs = [Run(0, 0, 2), Run(1, done, len(own) + wrong)]
        out = crowd.run(torch.cat((crowd.tokens(2), own, crowd.tokens(wrong))), runs)
        assert torch.equal(out[2:][: len(own)], whole[done:][: len(own)])
        done += len(own)


@pytest.mark.parametrize(("inputs", "widths"), [(1, (1, 2)), (45, (37, 130))])
def test_each_token_gets_its_adapter_with_the_same_bits_in_any_batch(ops, dtype, inputs, widths):
    slots = Slots(ops, [(1, 18), (7, 0), (0, 0)], inputs, widths, dtype)
    token_slots = torch.cat([torch.ones(60), torch.randint(4, (30,))])
    out, x = torch.randn(90, sum(widths)).to(dtype), noise(90, inputs, dtype=dtype)
    whole = assert_adds_adapters(slots, out, x, token_slots)
    for part in (slice(5, 5 + rows) for rows in range(1, 8)):
        assert torch.equal(slots.add(out[part], x[part], token_slots[part]), whole[part])
    assert_adds_adapters(slots, out, torch.arange(90, dtype=torch.int32) % inputs, token_slots)


@pytest.mark.parametrize("vocabulary", [1, 19, 1003])
def test_sampling_draws_the_references_tokens(ops, vocabulary):
    torch.manual_seed(0)
    settings = torch.cartesian_prod(
        *map(torch.tensor, [(0, 0.7, 4), (0.0, 1, 7, 900), (1, 0.9, 0.2), (0, 0.1)])
    )
    temperatures, top_ks, top_ps, min_ps = settings.T.tolist()
    metadata = make_metadata(
        len(settings), temperatures=temperatures, top_ks=top_ks, top_ps=top_ps, min_ps=min_ps
    )
    logits = noise(len(settings), vocabulary, dtype=torch.float32, scale=3)
    logits[:, 1::7] = -torch.inf
    assert torch.equal(ops.sample(logits, metadata), reference.sample(logits, metadata))


@pytest.mark.parametrize("vocab_size", [37, 1003])
@pytest.mark.parametrize("kernel", [Kernel.BATCH, Kernel.SAMPLING], ids=str)
def test_batches_and_sampling_pass_the_start_up_check(ops, kernel, vocab_size):
    outcomes = check_kernel(kernel, ops, step_shapes(vocab_size), torch.device("cpu"))
    assert {each.problem for each in outcomes} == {None}
