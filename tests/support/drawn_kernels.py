"""Calls of the native kernels in drawn shapes, each with what its reference gives.

Most are the start-up check's own cases, for a model that hypothesis has made up. `DRAWN` has a
function for each group of entry points in `kernels.h`.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from hypothesis import strategies as st

from gpu_worker.checkpoint.config import HeadShape, MoEConfig, RouterConfig
from gpu_worker.kernels import reference
from gpu_worker.kernels.delta_net import DeltaNetShape
from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.kernels.step import MAX_SPAN
from gpu_worker.selfcheck import attention_cases, latent_cases, layer_cases, quantized_cases
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.delta_net_cases import Run, delta_net_case
from gpu_worker.selfcheck.expert_cases import expert_cases
from gpu_worker.selfcheck.linear_cases import linear_cases
from gpu_worker.selfcheck.lora_cases import lora_cases
from gpu_worker.selfcheck.shapes import (
    AttentionShape,
    GateShape,
    KernelShapes,
    LatentShape,
    LinearShape,
    NormShape,
    RopeShape,
)
from tests.support import drawn_steps
from tests.support.forms import FORMS, matrix_of

FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
CACHE_TYPES = st.sampled_from([None, torch.float8_e4m3fn, torch.float8_e5m2])
ANY_FORM = st.sampled_from(list(FORMS.values()))
EITHER = st.booleans()


def sizes(most):
    """Any, but often at the edge of a vector, a panel or a tile."""
    edges = {
        tiles * size + by for size in (8, 16, 256) for tiles in (1, 2, 3, 4) for by in (-1, 0, 1)
    }
    return st.integers(1, most) | st.sampled_from([most, *sorted(n for n in edges if n < most)])


def inputs_for(draw, dtype, *calls, most_tokens=150, **more):
    shapes = KernelShapes(
        dtype=dtype,
        stored_dtype=draw(FLOATS) if dtype == torch.float32 else dtype,
        block_size=1 << draw(st.integers(0, 8)),
        calls=calls,
        **{"vocab_size": 0} | more,
    )
    inputs = Inputs(shapes, torch.device("cpu"), thorough=False)
    inputs.token_counts = draw(sizes(9)), draw(sizes(most_tokens))
    inputs._generator.manual_seed(draw(st.integers(0, 2**16)))
    return inputs


def linear_shape(draw, name="layer", **fixed):
    drawn = {"bias": draw(EITHER), "wide": draw(EITHER), "normed": draw(EITHER)}
    return LinearShape(name, draw(sizes(300)), draw(sizes(1100)), **drawn | fixed)


def products(draw, ops, dtype):
    shape = linear_shape(draw)
    yield from linear_cases(ops, inputs_for(draw, dtype, shape, hidden_size=shape.inputs))
    exact = LinearShape("router", shape.outputs, shape.inputs, wide=True, float32=True)
    yield from linear_cases(ops, inputs_for(draw, dtype, exact))


def quantized_products(draw, ops, dtype):
    shapes = linear_shape(draw, wide=False), linear_shape(draw, "head", wide=True)
    forms = draw(ANY_FORM), draw(ANY_FORM)
    inputs = inputs_for(draw, dtype, *shapes, forms=forms[:1], table_forms=forms[1:])
    yield from quantized_cases.quantized_linear_cases(ops, inputs)
    matrix = matrix_of(forms[0], shapes[0].outputs, shapes[0].inputs, shuffled=True)
    x = inputs.unroundable(inputs.token_counts[1], shapes[0].inputs)
    linear = ops.prepare_quantized_linear([matrix], x.dtype, None, True)
    yield Case("activation order", partial(linear, x), x.float() @ matrix.dequantize().T)


def _mixture(draw, dtype, **more):
    groups, members = draw(st.integers(1, 4)), draw(st.integers(2, 9))
    top_groups = draw(st.integers(1, groups))
    router = RouterConfig(
        float32=True,
        sigmoid=draw(EITHER),
        groups=groups,
        top_groups=top_groups,
        choice_bias=draw(st.sampled_from([None, "bias"])),
        expert_scales=draw(st.sampled_from([None, "scales"])),
    )
    moe = MoEConfig(
        count=groups * members,
        top_k=draw(st.integers(1, min(8, top_groups * members))),
        intermediate_size=draw(sizes(100)),
        layers=frozenset(),
        renormalize=draw(EITHER),
        router=router,
        activation=draw(st.sampled_from(["silu", "gelu_tanh"])),
        clamp=draw(st.sampled_from([None, (1.702, 1.0)])),
        bias=draw(EITHER),
    )
    held, hidden = draw(st.integers(1, moe.count)), draw(sizes(300))
    most = draw(st.sampled_from([40, 40, 40, 1100]))
    return inputs_for(
        draw, dtype, most_tokens=most, moe=moe, held_experts=held, hidden_size=hidden, **more
    )


def experts(draw, ops, dtype):
    return expert_cases(ops, _mixture(draw, dtype))


def quantized_experts(draw, ops, dtype):
    return quantized_cases.quantized_expert_cases(
        ops, _mixture(draw, dtype, forms=(draw(ANY_FORM),))
    )


def _heads(draw):
    kv_heads = draw(st.integers(1, 3))
    return HeadShape(kv_heads * draw(st.integers(1, 9)), kv_heads, 2 * draw(sizes(132)))


def _rope(draw, **fixed):
    heads, parts = _heads(draw), draw(st.sampled_from(["qkv", "qk", "q"]))
    width = (heads.heads + (len(parts) - 1) * heads.kv_heads) * heads.head_dim
    shape = RopeShape(
        heads=heads,
        turned=2 * draw(sizes(heads.head_dim // 2)),
        spread=draw(EITHER),
        parts=parts,
        norm=draw(st.sampled_from([None, "head", "projection"])),
        value_norm=draw(EITHER),
        query_scales=draw(EITHER),
        stride=width + draw(st.integers(0, 3)),
    )
    return replace(shape, **fixed)


def layers(draw, ops, dtype):
    width, activation = draw(sizes(1100)), draw(st.sampled_from(["silu", "gelu_tanh", "sigmoid"]))
    calls = (
        NormShape(width, draw(sizes(4)), draw(EITHER)),
        GateShape(activation, width, draw(EITHER)),
    )
    rope = _rope(draw, norm="projection", parts="qkv")
    rope = replace(rope, stride=(rope.heads.heads + rope.heads.kv_heads) * rope.heads.head_dim)
    inputs = inputs_for(
        draw, dtype, *calls, rope, hidden_size=width, vocab_size=width, logit_softcap=30.0
    )
    yield from layer_cases.embedding_cases(ops, inputs)
    yield from layer_cases.norm_cases(ops, inputs)
    yield from layer_cases.activation_cases(ops, inputs)


def cache_writes(draw, ops, dtype):
    shape = _rope(draw)
    inputs = inputs_for(draw, dtype, kv_dtype=draw(CACHE_TYPES), wide_norms=draw(EITHER))
    yield attention_cases._rope_case(ops, inputs, shape)
    yield attention_cases._store_case(ops, inputs, shape.heads)


def _requests(draw):
    """Those that decode and those that prefill, as their new tokens and their whole lengths."""

    def some(least, most, tokens):
        pairs = st.tuples(sizes(tokens), st.just(0) | sizes(1100))
        return [
            (new, new + old) for new, old in draw(st.lists(pairs, min_size=least, max_size=most))
        ]

    decodes = some(0, 4, 5)
    return decodes, some(int(not decodes), 2, 150)


def attention(draw, ops, dtype):
    heads, window = _heads(draw), draw(st.none() | sizes(600))
    spec = AttentionSpec(heads.head_dim**-0.5, window, draw(st.sampled_from([None, 5.0])))
    shape, inputs = (
        AttentionShape(heads, spec, draw(EITHER)),
        inputs_for(draw, dtype, kv_dtype=draw(CACHE_TYPES)),
    )
    yield attention_cases.attention_case(ops, inputs, "attention", shape, *_requests(draw))


def latent_attention(draw, ops, dtype):
    shape = LatentShape(
        heads=draw(sizes(20)),
        query_rank=draw(st.integers(0, 9)),
        latent_dim=draw(sizes(300)),
        nope_dim=draw(sizes(70)),
        rope_dim=2 * draw(sizes(35)),
        value_dim=draw(sizes(70)),
        interleaved=draw(EITHER),
    )
    inputs = inputs_for(draw, dtype, kv_dtype=draw(CACHE_TYPES))
    yield from latent_cases._product_cases(ops, inputs, shape)
    yield latent_cases._rope_case(ops, inputs, shape)
    yield latent_cases.latent_case(ops, inputs, "attention", shape, *_requests(draw))


def delta_net(draw, ops, dtype):
    key_heads = draw(st.integers(1, 3))
    shape = DeltaNetShape(
        key_heads=key_heads,
        value_heads=key_heads * draw(st.integers(1, 3)),
        key_dim=draw(sizes(256)),
        value_dim=draw(sizes(256)),
        taps=draw(st.integers(1, 16)),
        lag=draw(st.integers(0, MAX_SPAN - 1)),
    )
    steps, last = [], {}
    for _ in range(draw(st.integers(1, 4))):
        slots = draw(st.lists(st.integers(0, 3), min_size=1, unique=True))
        for slot in slots:
            before = last.get(slot, Run(slot, 0, 0))
            undone = draw(st.integers(0, max(min(shape.lag, before.tokens - 1), 0)))
            last[slot] = Run(slot, before.start + before.tokens - undone, draw(sizes(40)))
        steps.append([last[slot] for slot in slots])
    yield delta_net_case(ops, inputs_for(draw, dtype), shape, "steps", steps)


def adapters(draw, ops, dtype):
    shape = linear_shape(draw, draw(st.sampled_from(["layer", "head"])))
    model = {"hidden_size": draw(sizes(100)), "vocab_size": draw(sizes(100))}
    return lora_cases(ops, inputs_for(draw, dtype, shape, lora_rank=draw(sizes(70)), **model))


def encoder(draw, ops, dtype):
    inputs, heads, dim = inputs_for(draw, dtype), draw(st.integers(1, 4)), draw(sizes(130))
    x, residual = inputs.normal(2, inputs.token_counts[1], heads * dim, std=3) + 2
    norm, approximate = (residual, *inputs.normal(2, heads * dim), 0.1), draw(EITHER)
    yield Case("norm", partial(ops.layer_norm, x.clone(), *norm), reference.layer_norm(x, *norm))
    yield Case("GELU", partial(ops.gelu, x.clone(), approximate), reference.gelu(x, approximate))
    lengths = draw(st.lists(sizes(300), min_size=1, max_size=4))
    counts = [1] * len(lengths) if draw(EITHER) else lengths
    queries, keys, values = inputs.normal(sum(lengths), 3, heads, dim).unbind(1)
    rows = [Packing(torch.tensor([0, *accumulate(n)]).int(), tuple(n)) for n in (counts, lengths)]
    arguments = queries[: sum(counts)], keys, values, *rows
    run = partial(ops.encoder_attention, *arguments)
    yield Case("attention", run, reference.encoder_attention(*arguments))


DRAWN = {
    products: "check_storage pack linear look_up",
    quantized_products: "pack_quantized joined_linear look_up",
    experts: "route experts",
    quantized_experts: "pack_quantized experts",
    layers: "embed scale_add soft_cap rms_norm sum_squares act_and_mul",
    cache_writes: "store rope_and_store",
    attention: "attention",
    latent_attention: "head_linear latent_rope_and_store attention",
    delta_net: "causal_conv delta_rule",
    adapters: "count_lanes find_slots sort_by_slot add_lora",
    encoder: "layer_norm gelu encoder_attention",
    drawn_steps.sampling: "sample cutoffs",
    drawn_steps.batches: "apply_writes draft_ngrams build_batch",
    drawn_steps.choices: "choose",
}
