"""The sizes at which one rank will call each kernel, worked out before any weight is loaded.

Each layer says what it will call, as small hashable values. Layers that are alike say the same, so
the check covers every distinct shape and option once.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DecoderConfig,
    DeltaNetConfig,
    HeadShape,
    LatentAttentionConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from gpu_worker.checkpoint.families.encoders import EncoderConfig
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import share, share_heads, stage_layers
from gpu_worker.kernels.ops import Activation, AttentionSpec, Parts
from gpu_worker.kernels.quantized import Form
from gpu_worker.layers.delta_net import shape_of
from gpu_worker.quantization.format import Format

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LinearShape:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    wide: bool = False
    float32: bool = False  # its weights are
    normed: bool = False  # it is offered the norm before it
    activation: Activation | None = None  # and this after it, between its gates and its ups
    replicated: bool = False  # every rank computes all of it, and they must agree to the bit

    @property
    def gated(self) -> bool:
        return self.activation is not None


@dataclass(frozen=True, slots=True)
class NormShape:
    width: int
    runs: int = 1  # in a row, each normed apart
    wide: bool = False  # its weight is float32, even if the other norms' are not


@dataclass(frozen=True, slots=True)
class GateShape:
    """A call of `act_and_mul`."""

    activation: Activation
    width: int
    single: bool = False  # one gate for the whole row


@dataclass(frozen=True, slots=True)
class AttentionShape:
    heads: HeadShape
    spec: AttentionSpec  # without the sinks, which are weights
    sinks: bool = False
    two_way: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class RopeShape:
    """A call of `rope_and_store`."""

    heads: HeadShape
    turned: int  # elements of a head
    spread: bool
    parts: Parts
    norm: Literal["head", "projection"] | None
    value_norm: bool
    query_scales: bool
    stride: int  # between rows


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentShape:
    heads: int
    query_rank: int  # 0 for none
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    interleaved: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelShapes:
    dtype: torch.dtype
    stored_dtype: torch.dtype  # of the checkpoint; a backend may keep weights in it
    block_size: int
    vocab_size: int  # 0 for an encoder, which has no request table and draws no token
    # The distinct configs of the mixers and MLPs, and the distinct shapes that they call.
    calls: tuple[Hashable, ...]
    group: Group = field(default_factory=Group.single)
    max_drafts: int = 0
    kv_dtype: torch.dtype | None = None  # if the cache is float8
    # A model that runs through transformers' code uses none of the rest.
    hidden_size: int = 0
    wide_norms: bool = False  # their weights are float32
    logit_softcap: float | None = None
    moe: MoEConfig | None = None
    held_experts: int = 0
    forms: tuple[Form, ...] = ()  # of its quantised layers
    table_forms: tuple[Form, ...] = ()  # of its embedding and its head
    lora_rank: int = 0  # the highest that an adapter may have; 0 if none is served

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.kv_dtype or self.dtype

    def of(self, kind: type[T]) -> list[T]:
        return [each for each in self.calls if isinstance(each, kind)]


def shapes_of(
    config: ModelConfig,
    group: Group,
    dtype: torch.dtype,
    block_size: int,
    max_drafts: int = 0,
    kv_dtype: torch.dtype | None = None,
) -> KernelShapes:
    if isinstance(config, DecoderConfig):
        calls = _decoder_calls(config, group)
    elif isinstance(config, EncoderConfig):
        calls = _encoder_calls(config)
    else:
        calls = _transformers_calls(config)
    shapes = KernelShapes(
        dtype=dtype,
        stored_dtype=getattr(torch, config.dtype),
        block_size=block_size,
        vocab_size=config.vocab_size,
        calls=tuple(dict.fromkeys(calls)),
        group=group,
        max_drafts=max_drafts,
        kv_dtype=kv_dtype,
    )
    if isinstance(config, EncoderConfig):
        return replace(shapes, hidden_size=config.hidden_size, vocab_size=0)
    if not isinstance(config, DecoderConfig):
        return shapes
    moe, held = config.experts, 0
    if moe:
        held = len(group.experts_of(moe.count, group.dp_rank))
        if not group.expert_parallel:
            moe = replace(moe, intermediate_size=shard(moe.intermediate_size, group))
    return replace(
        shapes,
        hidden_size=config.hidden_size,
        wide_norms=config.norm_offset,
        logit_softcap=config.logit_softcap,
        moe=moe,
        held_experts=held,
    )


def with_format(shapes: KernelShapes, format: Format | None) -> KernelShapes:
    if not format:
        return shapes
    tables = filter(None, map(format.form, ("model.embed_tokens", "lm_head")))
    forms = tuple(sorted(format.forms, key=repr))  # every start draws the same numbers
    return replace(shapes, forms=forms, table_forms=tuple(dict.fromkeys(tables)))


def without_images(shapes: KernelShapes) -> KernelShapes:
    """Text is not to lose its attention kernels over a case that only images reach."""
    calls = (
        replace(each, two_way=False) if isinstance(each, AttentionShape) else each
        for each in shapes.calls
    )
    return replace(shapes, calls=tuple(calls))


def shard(total: int, group: Group) -> int:
    return len(share(total, group.tp_size, group.tp_rank))


def _transformers_calls(config: ModelConfig) -> Iterator[Hashable]:
    """Which of its layers slide or cap their scores shows only once such a model has run."""
    for heads in (HeadShape(config.heads, config.kv_heads, config.head_dim), *config.other_heads):
        yield AttentionShape(heads, AttentionSpec(0.125))
        yield AttentionShape(heads, AttentionSpec(0.125, window=200, softcap=30.0))


def _encoder_calls(config: EncoderConfig) -> Iterator[Hashable]:
    hidden, inner = config.hidden_size, config.intermediate_size
    yield config
    yield LinearShape("qkv", 3 * hidden, hidden, bias=True)
    yield LinearShape("attention output", hidden, hidden, bias=True)
    yield LinearShape("up", inner, hidden, bias=True)
    yield LinearShape("down", hidden, inner, bias=True)
    for rows in (hidden, 1):  # of the head that a reranker has
        yield LinearShape("classifier", rows, hidden, wide=True, float32=True, replicated=True)


def _decoder_calls(config: DecoderConfig, group: Group) -> Iterator[Hashable]:
    yield NormShape(config.hidden_size)
    for layer in map(config.layer, range(config.layers)):
        for part in filter(None, (layer.mixer, layer.mlp, layer.experts_beside)):
            yield part
            yield from CALLS[type(part)](config, part, group)
    if config.per_layer_embedding_size:
        yield from _per_layer_embedding_calls(config, group)
    rows = -(-config.vocab_size // group.tp_size)
    yield LinearShape("head", rows, config.hidden_size, wide=True)


def _per_layer_embedding_calls(config: DecoderConfig, group: Group) -> Iterator[Hashable]:
    hidden, size = config.hidden_size, config.per_layer_embedding_size
    layers, inner = len(stage_layers(config, group.pp_size, group.pp_rank)), shard(size, group)
    yield LinearShape("per-layer embeddings", layers * size, hidden)
    yield NormShape(size, layers, wide=True)
    yield LinearShape("per-layer gate", inner, hidden)
    yield GateShape("gelu_tanh", inner)
    yield LinearShape("per-layer down", hidden, inner)


def _attention_calls(
    config: DecoderConfig, layer: AttentionConfig, group: Group
) -> Iterator[Hashable]:
    own = share_heads(layer.heads, layer.kv_heads, group.tp_size, group.tp_rank)
    heads = HeadShape(len(own.query), len(own.kv), layer.head_dim)
    parts: Parts = "q" if layer.kv_source is not None else "qk" if layer.keys_as_values else "qkv"
    width = heads.heads * heads.head_dim
    outputs = width * (1 + layer.output_gate) + (len(parts) - 1) * heads.kv_heads * heads.head_dim
    yield LinearShape(parts, outputs, config.hidden_size, layer.qkv_bias, normed=True)
    yield RopeShape(
        heads=heads,
        turned=layer.rope.dim - 2 * layer.rope.still,
        spread=layer.rope.still > 0,
        parts=parts,
        norm=layer.qk_norm,
        value_norm=layer.value_norm,
        query_scales=layer.query_scale is not None,
        stride=outputs,
    )
    spec = AttentionSpec(layer.scale, layer.window, layer.softcap)
    yield AttentionShape(heads, spec, layer.sinks, layer.two_way)
    if layer.output_gate:
        yield GateShape("sigmoid", width)
    adds_bias = group.tp_rank == 0
    yield LinearShape("output", config.hidden_size, width, layer.output_bias and adds_bias)


def _delta_net_calls(
    config: DecoderConfig, layer: DeltaNetConfig, group: Group
) -> Iterator[Hashable]:
    shape, hidden = shape_of(layer, group, max_drafts=0), config.hidden_size
    yield LinearShape("delta net's input", sum(shape.projections), hidden, normed=True)
    yield shape
    yield LinearShape("delta net's output", hidden, shape.outputs)


def _latent_calls(
    config: DecoderConfig, layer: LatentAttentionConfig, group: Group
) -> Iterator[Hashable]:
    hidden, heads, rank = config.hidden_size, shard(layer.heads, group), layer.query_rank or 0
    down, queries = rank + layer.latent_dim + layer.rope.dim, layer.nope_dim + layer.rope.dim
    yield LinearShape("latents", down, hidden, layer.bias, normed=rank > 0)
    yield NormShape(rank or hidden)
    yield LinearShape("queries", heads * queries, rank or hidden, normed=rank > 0)
    yield LatentShape(
        heads=heads,
        query_rank=rank,
        latent_dim=layer.latent_dim,
        nope_dim=layer.nope_dim,
        rope_dim=layer.rope.dim,
        value_dim=layer.value_dim,
        interleaved=layer.interleaved,
    )
    adds_bias = group.tp_rank == 0
    yield LinearShape("output", hidden, heads * layer.value_dim, layer.bias and adds_bias)


def _mlp_calls(config: DecoderConfig, mlp: MLPConfig, group: Group) -> Iterator[Hashable]:
    hidden, inner, kind = config.hidden_size, shard(mlp.intermediate_size, group), mlp.activation
    yield LinearShape("gate and up", 2 * inner, hidden, mlp.bias, normed=True, activation=kind)
    yield GateShape(kind, inner)
    yield LinearShape("down", hidden, inner, mlp.bias and group.tp_rank == 0)


def _moe_calls(config: DecoderConfig, moe: MoEConfig, group: Group) -> Iterator[Hashable]:
    hidden, router, outputs = config.hidden_size, moe.router, moe.router_outputs
    exact = router.float32
    yield LinearShape("router", outputs, hidden, router.bias, exact, float32=exact, replicated=True)
    if router.norm:
        yield NormShape(hidden, wide=True)
    if moe.shared:
        inner = shard(moe.shared.intermediate_size, group)
        yield LinearShape("shared gate and up", 2 * inner, hidden)
        yield GateShape("silu", inner)
        yield LinearShape("shared down", hidden, inner)
        if moe.shared.gate:
            yield GateShape("sigmoid", hidden, single=True)


# For each kind of mixer and MLP. A kernel's cases pick out what concerns them with `shapes.of`.
CALLS: dict[type, Callable[[DecoderConfig, Any, Group], Iterator[Hashable]]] = {
    AttentionConfig: _attention_calls,
    DeltaNetConfig: _delta_net_calls,
    LatentAttentionConfig: _latent_calls,
    MLPConfig: _mlp_calls,
    MoEConfig: _moe_calls,
}
