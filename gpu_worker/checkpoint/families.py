"""The model families that run on Octavo's own layers, each told by how it differs from Llama.

To add one, write a function from its config.json to a `DecoderConfig` and list it in `FAMILIES`.
A key that a config leaves out takes the value that transformers gives it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DecoderConfig,
    Json,
    MoEConfig,
    Rope,
    number,
    published_dtype,
    size,
)
from octavo_core.errors import StartupError


def llama(raw: Json) -> DecoderConfig:
    bias = bool(raw.get("attention_bias"))
    return replace(
        _decoder(raw), qkv_bias=bias, output_bias=bias, mlp_bias=bool(raw.get("mlp_bias"))
    )


def mistral(raw: Json) -> DecoderConfig:
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    raw = {**defaults, **raw}
    return replace(_decoder(raw), mixers=_windowed(raw))


def qwen2(raw: Json) -> DecoderConfig:
    return replace(_qwen(raw, first_sliding=raw.get("max_window_layers", 28)), qkv_bias=True)


def qwen3(raw: Json) -> DecoderConfig:
    config = _qwen({"head_dim": 128, **raw}, first_sliding=raw.get("max_window_layers", 28))
    bias = bool(raw.get("attention_bias"))
    return replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias)


def granite(raw: Json) -> DecoderConfig:
    return replace(
        llama(raw),
        attention_scale=number(raw, "attention_multiplier", 1.0),
        embedding_scale=number(raw, "embedding_multiplier", 1.0),
        residual_scale=number(raw, "residual_multiplier", 1.0),
        logit_scale=1 / number(raw, "logits_scaling", 1.0),
    )


def mixtral(raw: Json) -> DecoderConfig:
    raw = {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, **raw}
    config = mistral({**raw, "layer_types": None})  # which transformers does not read here
    experts = _experts(
        {**raw, "num_local_experts": raw.get("num_experts") or raw.get("num_local_experts")}
    )
    return replace(
        config, experts=replace(experts, module="block_sparse_moe", names=("w1", "w3", "w2"))
    )


def qwen3_moe(raw: Json) -> DecoderConfig:
    raw = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, **raw}
    config = qwen3({"head_dim": None, **raw, "max_window_layers": 0, "layer_types": None})
    every, dense = size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    experts = replace(
        _experts({"num_local_experts": raw["num_experts"], **raw}),
        intermediate_size=size(raw, "moe_intermediate_size", 768),
        layers=frozenset(range(every - 1, config.layers, every)) - frozenset(dense),
        renormalize=bool(raw.get("norm_topk_prob")),
    )
    return replace(config, experts=experts)


def granite_moe(raw: Json) -> DecoderConfig:
    experts = replace(
        _experts(raw),
        module="block_sparse_moe",
        router="router.layer",
        names=("input_linear", "output_linear"),
    )
    return replace(granite(raw), experts=experts)


FAMILIES: dict[str, Callable[[Json], DecoderConfig]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "granite": granite,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "granitemoe": granite_moe,
}


def _decoder(raw: Json) -> DecoderConfig:
    """What all the families have in common."""
    hidden_size, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    kv_heads = size(raw, "num_key_value_heads", heads)
    head_dim = size(raw, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise StartupError(f"config.json's {heads} heads cannot share {kv_heads} KV heads evenly.")
    if head_dim % 2:
        raise StartupError(f"Rope needs an even head_dim, and config.json gives {head_dim}.")
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise StartupError(f"{raw['model_type']} runs with hidden_act silu, not {activation!r}.")
    context = size(raw, "max_position_embeddings", 2048)
    rope = _rope(raw, context)
    if rope.kind == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        context = max(context, int(rope.trained_context * rope.factor))
    return DecoderConfig(
        model_type=raw["model_type"],
        vocab_size=size(raw, "vocab_size"),
        max_context=context,
        dtype=published_dtype(raw),
        hidden_size=hidden_size,
        intermediate_size=size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mixers=(AttentionConfig(),) * size(raw, "num_hidden_layers"),
        norm_eps=number(raw, "rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        attention_scale=head_dim**-0.5,
    )


def _qwen(raw: Json, first_sliding: int) -> DecoderConfig:
    raw = {"sliding_window": 4096, "max_position_embeddings": 32768, **raw}
    config = _decoder(raw)
    if not raw.get("use_sliding_window"):
        return config
    return replace(config, mixers=_windowed(raw, first_sliding))


def _windowed(raw: Json, first_sliding: int = 0) -> tuple[AttentionConfig, ...]:
    window = None if raw["sliding_window"] is None else size(raw, "sliding_window")
    sliding, full = AttentionConfig(window=window), AttentionConfig()
    layers = size(raw, "num_hidden_layers")
    if not (kinds := raw.get("layer_types")):
        return tuple(sliding if layer >= first_sliding else full for layer in range(layers))
    if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError(
            f"config.json's layer_types must give full_attention or sliding_attention for each "
            f"of {layers} layers."
        )
    return tuple(sliding if kind == "sliding_attention" else full for kind in kinds)


def _experts(raw: Json) -> MoEConfig:
    count, chosen = size(raw, "num_local_experts", 8), size(raw, "num_experts_per_tok", 2)
    if chosen > count:
        raise StartupError(f"config.json sends each token to {chosen} of only {count} experts.")
    return MoEConfig(
        count=count,
        top_k=chosen,
        intermediate_size=size(raw, "intermediate_size"),
        layers=frozenset(range(size(raw, "num_hidden_layers"))),
    )


def _rope(raw: Json, context: int) -> Rope:
    """Read either layout: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
    section = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in section.values()):
        raise StartupError(f"{raw['model_type']} takes no rope settings by layer type.")
    given = {**raw, **section}
    kind: Any = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise StartupError(
            f"Rope scaling of type {kind!r} is not supported; linear, llama3 and yarn are."
        )
    if number(given, "partial_rotary_factor", 1.0) != 1:
        raise StartupError(f"partial_rotary_factor is not supported for {raw['model_type']}.")
    rope = Rope(kind=kind, theta=number(given, "rope_theta", 10000.0))
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=number(given, "factor"))
    rope = replace(rope, trained_context=size(given, "original_max_position_embeddings", context))
    if kind == "llama3":
        turns = number(given, "low_freq_factor"), number(given, "high_freq_factor")
        return replace(rope, factor=number(given, "factor"), turns=turns)
    factor = number(given, "factor", context / rope.trained_context)
    return replace(
        rope,
        factor=factor,
        turns=(number(given, "beta_slow", 1.0), number(given, "beta_fast", 32.0)),
        truncate=bool(given.get("truncate", True)),
        attention_factor=number(given, "attention_factor", _yarn_attention_factor(given, factor)),
    )


def _yarn_attention_factor(given: Json, factor: float) -> float:
    """A longer context flattens the softmax, so YaRN makes queries and keys a little longer."""
    growth = 0.1 * math.log(max(factor, 1.0))
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = number(given, "mscale"), number(given, "mscale_all_dim")
        return (1 + growth * above) / (1 + growth * below)
    return 1 + growth
