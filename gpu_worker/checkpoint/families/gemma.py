"""Gemma 2, 3 and 4.

All three put norms after attention and the MLP as well as before, use GELU, and give most layers a
window. Gemma 2 caps its scores. Gemma 3 norms queries and keys instead, and has one rope for
windowed layers and another for full ones. Gemma 4's full layers also have wider and fewer KV heads;
its small models share KV between layers and have per-layer embeddings, and one has experts.

An image's tokens attend both ways in all of Gemma 3's layers, and in the windowed ones of those
Gemma 4 models that say so. The window then bounds only how far back they see.
"""

from dataclasses import replace

from gpu_worker.checkpoint.config import (
    STACKED_EXPERTS,
    AttentionConfig,
    DecoderConfig,
    Json,
    MoEConfig,
    RouterConfig,
    count,
    number,
    size,
)
from gpu_worker.checkpoint.families.common import (
    activation_of,
    attention_of,
    decoder,
    experts_of,
    sliding_layers,
    with_attention,
    with_mlps,
)
from gpu_worker.checkpoint.families.refusals import NotNative
from octavo_core.errors import StartupError

# Gemma 3's larger models were published with most of these left out.
_DEFAULTS: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2: Json = {
    **_DEFAULTS,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA4: Json = {
    **_DEFAULTS,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_GEMMA4_ROPES: Json = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def gemma2(raw: Json) -> DecoderConfig:
    raw = {**_GEMMA2, **raw}
    slides = sliding_layers(raw, lambda layer: layer % 2 == 0)
    return with_attention(
        _gemma(raw, [_attention(raw, sliding) for sliding in slides]),
        scale=number(raw, "query_pre_attn_scalar") ** -0.5,
        softcap=_cap(raw, "attn_logit_softcapping"),
    )


def gemma3(raw: Json) -> DecoderConfig:
    raw = {**_DEFAULTS, "vocab_size": 262208, **raw}
    if any(isinstance(each, dict) for each in (raw.get("rope_scaling") or {}).values()):
        raise NotNative(f"{raw['model_type']} takes no rope_scaling by layer type.")
    period, ropes = size(raw, "sliding_window_pattern", 6), raw.get("rope_parameters") or {}
    windowed = {"rope_theta": raw.get("rope_local_base_freq", 1e4), **_rope_of(ropes, True)}
    full = {"rope_theta": raw.get("rope_theta", 1e6), **_rope_of(ropes, False)}
    full |= raw.get("rope_scaling") or {}
    layers = [
        _attention(_with_rope(raw, windowed if sliding else full), sliding)
        for sliding in sliding_layers(raw, lambda layer: (layer + 1) % period > 0)
    ]
    scale = number(raw, "query_pre_attn_scalar") ** -0.5
    return with_attention(_gemma(raw, layers), scale=scale, qk_norm="head", two_way=True)


def gemma4(raw: Json) -> DecoderConfig:
    raw = {**_GEMMA4, **raw}
    # transformers makes the last layer a full one, whatever the config says.
    slides = [*sliding_layers(raw, lambda layer: (layer + 1) % 6 > 0)[:-1], False]
    layers = [_gemma4_attention(raw, index, sliding) for index, sliding in enumerate(slides)]
    shared = count(raw, "num_kv_shared_layers")
    config = _gemma(raw, _share_kv(layers, shared))
    mlps, first = config.mlps, len(layers) - shared
    if raw.get("use_double_wide_mlp"):
        wide = replace(mlps[0], intermediate_size=2 * mlps[0].intermediate_size)
        mlps = mlps[:first] + (wide,) * shared
    per_layer_size = count(raw, "hidden_size_per_layer_input")
    if per_layer_size and size(raw, "vocab_size_per_layer_input") != config.vocab_size:
        raise NotNative("Per-layer embeddings need vocab_size_per_layer_input to be vocab_size.")
    if per_layer_size:
        config = _with_pad_token(config, raw.get("pad_token_id") or 0)
    return replace(
        config,
        mlps=mlps,
        experts=_gemma4_experts(raw) if raw.get("enable_moe_block") else None,
        experts_beside_mlp=True,
        norm_offset=False,
        layer_scalars=True,
        per_layer_embedding_size=per_layer_size,
    )


def gemma4_unified(raw: Json) -> DecoderConfig:
    """Gemma 4 12B, whose text side has neither experts nor per-layer embeddings."""
    raw = {"max_position_embeddings": 262144, "sliding_window": 1024, **raw}
    raw = {"use_bidirectional_attention": "vision", **raw}
    return gemma4({**raw, "hidden_size_per_layer_input": 0, "enable_moe_block": False})


def _gemma(raw: Json, layers: list[AttentionConfig]) -> DecoderConfig:
    if raw.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise StartupError(
            "This model attends to later tokens too (use_bidirectional_attention), and Octavo's "
            "decoders read only earlier ones."
        )
    config = decoder({**raw, "hidden_act": None}, layers[-1])
    return replace(
        with_mlps(config, activation=activation_of(raw, "gelu_tanh", "hidden_activation")),
        mixers=tuple(layers),
        norm_offset=True,
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        rounded_embedding_scale=True,
        logit_softcap=_cap(raw, "final_logit_softcapping"),
        overflows_float16=True,
    )


def _attention(raw: Json, sliding: bool) -> AttentionConfig:
    window = size(raw, "sliding_window") if sliding and raw["sliding_window"] is not None else None
    bias = bool(raw.get("attention_bias"))
    return replace(attention_of(raw), window=window, qkv_bias=bias, output_bias=bias)


def _gemma4_attention(raw: Json, index: int, sliding: bool) -> AttentionConfig:
    if raw.get("rope_scaling"):
        raise NotNative(f"{raw['model_type']} takes rope_parameters, not rope_scaling.")
    rope = dict(_rope_of(raw.get("rope_parameters") or _GEMMA4_ROPES, sliding))
    number(rope, "rope_theta")  # it has no default here
    turning = 1.0
    if rope.get("rope_type") == "proportional":
        turning = number(rope, "partial_rotary_factor", 1.0)
        rope = {"factor": 1.0, **rope, "rope_type": "linear", "partial_rotary_factor": 1.0}
    layer = _attention(_with_rope({**raw, **_head_shape(raw, index, sliding)}, rope), sliding)
    if not (pairs := int(turning * layer.head_dim // 2)):
        raise NotNative(f"A partial_rotary_factor of {turning} leaves rope nothing to turn.")
    return replace(
        layer,
        rope=replace(layer.rope, still=max(layer.head_dim // 2 - pairs, 0)),
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        keys_as_values=bool(raw.get("attention_k_eq_v")) and not sliding,
        two_way=sliding and raw.get("use_bidirectional_attention") == "vision",
    )


def _head_shape(raw: Json, index: int, sliding: bool) -> Json:
    """How a layer differs: published as `global_` keys, and saved by layer by transformers."""
    if "per_layer_config" in raw:
        layers = raw["per_layer_config"] or {}
        own: Json = next((layers[key] for key in layers if key.lstrip("0") == str(index or "")), {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise NotNative(f"{', '.join(sorted(others))} cannot differ from layer to layer.")
        return own
    if sliding:
        return {}
    fewer = raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads")
    kv_heads = size(raw, "num_global_key_value_heads" if fewer else "num_key_value_heads")
    return {"head_dim": size(raw, "global_head_dim"), "num_key_value_heads": kv_heads}


def _share_kv(layers: list[AttentionConfig], shared: int) -> list[AttentionConfig]:
    """Each of the last layers reads the KV of the latest one of its kind that keeps any."""
    first = max(len(layers) - shared, 0)
    sources = {layer: index for index, layer in enumerate(layers[:first])}
    if not all(layer in sources for layer in layers[first:]):
        raise StartupError(
            f"With num_kv_shared_layers at {shared} of {len(layers)}, some layer has no earlier "
            f"one of its kind whose KV it could read."
        )
    return layers[:first] + [replace(layer, kv_source=sources[layer]) for layer in layers[first:]]


def _gemma4_experts(raw: Json) -> MoEConfig:
    chosen = {"num_local_experts": size(raw, "num_experts")}
    chosen["num_experts_per_tok"] = size(raw, "top_k_experts")
    return replace(
        experts_of({**raw, **chosen}),
        intermediate_size=size(raw, "moe_intermediate_size"),
        activation="gelu_tanh",
        names=STACKED_EXPERTS,
        router=RouterConfig(
            module="router.proj", norm="router.scale", expert_scales="router.per_expert_scale"
        ),
    )


def _with_pad_token(config: DecoderConfig, pad: object) -> DecoderConfig:
    if type(pad) is int and 0 <= pad < config.vocab_size:
        return replace(config, pad_token_id=pad)
    return replace(config, no_images=f"its pad_token_id {pad!r} is outside its vocabulary")


def _rope_of(by_type: Json, sliding: bool) -> Json:
    return by_type.get("sliding_attention" if sliding else "full_attention") or {}


def _with_rope(raw: Json, rope: Json) -> Json:
    return {**raw, "rope_scaling": None, "rope_parameters": rope}


def _cap(raw: Json, key: str) -> float | None:
    return None if raw.get(key) is None else number(raw, key)
