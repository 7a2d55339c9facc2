"""The sizes at which one rank will call each kernel, worked out before any weight is loaded."""

from dataclasses import dataclass, replace

import torch

from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DecoderConfig,
    HeadShape,
    ModelConfig,
    MoEConfig,
)
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import share, share_heads
from gpu_worker.kernels.ops import Activation, AttentionSpec


@dataclass(frozen=True, slots=True)
class LinearShape:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    wide: bool = False
    normed: bool = False  # it is offered the norm before it
    activation: Activation | None = None  # and this after it, between its gates and its ups
    replicated: bool = False  # every rank computes all of it, and they must agree to the bit

    @property
    def gated(self) -> bool:
        return self.activation is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelShapes:
    dtype: torch.dtype
    stored_dtype: torch.dtype  # of the checkpoint; a backend may keep weights in it
    block_size: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_dim: int
    other_heads: tuple[HeadShape, ...] = ()
    attention: tuple[AttentionSpec, ...]
    # A model that runs through transformers' code uses none of the rest.
    qk_norm: bool = False
    hidden_size: int = 0
    intermediate_size: int = 0
    linears: tuple[LinearShape, ...] = ()
    moe: MoEConfig | None = None
    held_experts: int = 0


def shapes_of(
    config: ModelConfig, group: Group, dtype: torch.dtype, block_size: int
) -> KernelShapes:
    heads = share_heads(config.heads, config.kv_heads, group.tp_size, group.tp_rank)
    shapes = KernelShapes(
        dtype=dtype,
        stored_dtype=getattr(torch, config.dtype),
        block_size=block_size,
        vocab_size=config.vocab_size,
        heads=len(heads.query),
        kv_heads=len(heads.kv),
        head_dim=config.head_dim,
        other_heads=config.other_heads,
        # Which of its layers slide or cap their scores shows only once such a model has run.
        attention=(AttentionSpec(0.125), AttentionSpec(0.125, window=200, softcap=30.0)),
    )
    return _with_layers(shapes, config, group) if isinstance(config, DecoderConfig) else shapes


def _with_layers(shapes: KernelShapes, config: DecoderConfig, group: Group) -> KernelShapes:
    def shard(total: int) -> int:
        return len(share(total, group.tp_size, group.tp_rank))

    layers = [mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig)]
    first, mlp = layers[0], config.mlps[0]
    hidden, inner, dim = config.hidden_size, shard(mlp.intermediate_size), config.head_dim
    qkv = (shapes.heads + 2 * shapes.kv_heads) * dim
    linears = [
        LinearShape("qkv", qkv, hidden, first.qkv_bias, normed=True),
        LinearShape("output", hidden, shapes.heads * dim, first.output_bias),
        LinearShape("head", -(-config.vocab_size // group.tp_size), hidden, wide=True),
    ]
    moe, held = config.experts, 0
    if moe is None or len(moe.layers) < config.layers:
        linears += [
            LinearShape(
                "gate and up", 2 * inner, hidden, mlp.bias, normed=True, activation=mlp.activation
            ),
            LinearShape("down", hidden, inner, mlp.bias),
        ]
    if moe:
        linears.append(LinearShape("router", moe.count, hidden, replicated=True))
        held = shard(moe.count) if group.expert_parallel else moe.count
        if not group.expert_parallel:
            moe = replace(moe, intermediate_size=shard(moe.intermediate_size))
    specs = dict.fromkeys(AttentionSpec(each.scale, each.window, each.softcap) for each in layers)
    return replace(
        shapes,
        attention=tuple(specs),
        qk_norm=first.qk_norm == "head",
        hidden_size=hidden,
        intermediate_size=inner,
        linears=tuple(linears),
        moe=moe,
        held_experts=held,
    )
