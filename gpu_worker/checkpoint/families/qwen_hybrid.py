"""Qwen3-Next and Qwen3.5 have three gated delta nets to each layer of attention.

That attention is Qwen3's, with a gate on its output and rope on a quarter of each head. Norms scale
by 1 + weight. A mixture of experts has a shared expert, behind a gate of its own.
"""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, DeltaNetConfig, Json, size
from gpu_worker.checkpoint.families.common import attention_of, decoder, layer_kinds
from gpu_worker.checkpoint.families.experts import qwen_experts
from gpu_worker.checkpoint.families.qwen_vl import with_mrope
from octavo_core.errors import StartupError

MAX_HEAD_DIM = 256  # a GPU holds one head's state in registers
MAX_TAPS = 16
# transformers does not read these keys, so falling back to it would not honour them either.
_ASSUMED: dict[str, tuple[object, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu", None),
}

_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT_DEFAULTS = {
    **_MOE_DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}


def qwen3_5(raw: Json) -> DecoderConfig:
    return with_mrope(_hybrid(raw, interleaved=False), raw, [11, 11, 10])


def qwen3_5_moe(raw: Json) -> DecoderConfig:
    # transformers reads none of these three for this family.
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}
    raw = {**_DEFAULTS, **_MOE_DEFAULTS, **raw, **fixed}
    return replace(qwen3_5(raw), experts=qwen_experts(raw, shared=True))


def qwen3_next(raw: Json) -> DecoderConfig:
    raw = {**_NEXT_DEFAULTS, **raw}
    return replace(_hybrid(raw, interleaved=True), experts=qwen_experts(raw, shared=True))


def _hybrid(raw: Json, interleaved: bool) -> DecoderConfig:
    raw, bias = {**_DEFAULTS, **raw}, bool(raw.get("attention_bias"))
    for key, values in _ASSUMED.items():
        if raw.get(key, values[0]) not in values:
            raise StartupError(
                f"{raw['model_type']} runs with {key} {values[0]}, not {raw[key]!r}."
            )
    attention = replace(
        attention_of(raw, partial_rope=True),
        qk_norm="head",
        output_gate=True,
        qkv_bias=bias,
        output_bias=bias,
    )
    delta_net = _delta_net(raw, interleaved)
    mixers = tuple(attention if attends else delta_net for attends in _attending_layers(raw))
    return replace(decoder(raw, attention), mixers=mixers, norm_offset=True)


def _delta_net(raw: Json, interleaved: bool) -> DeltaNetConfig:
    def limited(key: str, default: int, most: int) -> int:
        if (value := size(raw, key, default)) > most:
            raise StartupError(f"config.json's {key} can be at most {most}, not {value}.")
        return value

    keys, values = size(raw, "linear_num_key_heads", 16), size(raw, "linear_num_value_heads", 32)
    if values % keys:
        raise StartupError(
            f"config.json's {values} linear_num_value_heads cannot share {keys} "
            "linear_num_key_heads evenly."
        )
    return DeltaNetConfig(
        key_heads=keys,
        value_heads=values,
        key_dim=limited("linear_key_head_dim", 128, MAX_HEAD_DIM),
        value_dim=limited("linear_value_head_dim", 128, MAX_HEAD_DIM),
        taps=limited("linear_conv_kernel_dim", 4, MAX_TAPS),
        interleaved=interleaved,
    )


def _attending_layers(raw: Json) -> list[bool]:
    layers = size(raw, "num_hidden_layers")
    if raw.get("layer_types") is None:
        every = size(raw, "full_attention_interval", 4)
        return [(layer + 1) % every == 0 for layer in range(layers)]
    kinds = layer_kinds(raw, "layer_types", ("full_attention", "linear_attention"), layers)
    return [kind == "full_attention" for kind in kinds]
