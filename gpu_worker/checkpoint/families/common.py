"""The keys of config.json that most families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_worker.checkpoint.config import (
    Activation,
    AttentionConfig,
    DecoderConfig,
    Json,
    MLPConfig,
    MoEConfig,
    number,
    published_dtype,
    size,
)
from gpu_worker.checkpoint.families.refusals import NotNative
from gpu_worker.checkpoint.families.rope import read_rope
from octavo_core.api.limits import INT32_MAX
from octavo_core.errors import StartupError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def decoder(raw: Json, attention: AttentionConfig | None = None) -> DecoderConfig:
    """What all the families have in common. Every layer gets `attention`, by default Llama's."""
    attention = attention or attention_of(raw)
    context, rope = size(raw, "max_position_embeddings", 2048), attention.rope
    if rope.kind == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        context = max(context, int(min(rope.trained_context * rope.factor, INT32_MAX)))
    served = min(context, rope.trained_context) if rope.kind == "longrope" else context
    layers = size(raw, "num_hidden_layers")
    mlp = MLPConfig(intermediate_size=size(raw, "intermediate_size"), activation=activation_of(raw))
    return DecoderConfig(
        model_type=raw["model_type"],
        vocab_size=size(raw, "vocab_size"),
        max_context=served,
        longer_context=context if context > served else 0,
        dtype=published_dtype(raw),
        hidden_size=size(raw, "hidden_size"),
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        mixers=(attention,) * layers,
        mlps=(mlp,) * layers,
        norm_eps=number(raw, "rms_norm_eps", 1e-6),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
    )


def attention_of(raw: Json, partial_rope: bool = False) -> AttentionConfig:
    """Llama's attention. `partial_rope` is for families that honour `partial_rotary_factor`."""
    heads = size(raw, "num_attention_heads")
    kv_heads = size(raw, "num_key_value_heads", heads)
    head_dim = size(raw, "head_dim", size(raw, "hidden_size") // heads)
    if heads % kv_heads:
        raise StartupError(f"config.json's {heads} heads cannot share {kv_heads} KV heads evenly.")
    if head_dim % 2:
        raise StartupError(f"Rope needs an even head_dim, and config.json gives {head_dim}.")
    rope = read_rope(raw, size(raw, "max_position_embeddings", 2048), head_dim, partial_rope)
    return AttentionConfig(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope, scale=head_dim**-0.5
    )


def activation_of(raw: Json, allowed: Activation = "silu", key: str = "hidden_act") -> Activation:
    name = raw.get(key) or allowed
    if name != allowed and _ACTIVATIONS.get(str(name)) != allowed:
        usual = next(known for known, kind in _ACTIVATIONS.items() if kind == allowed)
        raise NotNative(f"Octavo's own {raw['model_type']} has {key} {usual}, not {name!r}.")
    return allowed


def with_attention(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    """The same model, with these fields changed in each `AttentionConfig`."""
    mixers = tuple(
        replace(mixer, **changes) if isinstance(mixer, AttentionConfig) else mixer
        for mixer in config.mixers
    )
    return replace(config, mixers=mixers)


def with_mlps(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    return replace(config, mlps=tuple(replace(mlp, **changes) for mlp in config.mlps))


def windowed(config: DecoderConfig, raw: Json, first_sliding: int = 0) -> DecoderConfig:
    """Give `sliding_window` to the layers that `layer_types` names, or else to the later ones."""
    window = None if raw["sliding_window"] is None else size(raw, "sliding_window")
    slides = sliding_layers(raw, lambda layer: layer >= first_sliding)
    mixers = tuple(
        replace(mixer, window=window) if sliding else mixer
        for mixer, sliding in zip(config.mixers, slides, strict=True)
    )
    return replace(config, mixers=mixers)


def sliding_layers(raw: Json, default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has a window, by `layer_types` if config.json gives them."""
    layers = size(raw, "num_hidden_layers")
    if not raw.get("layer_types"):
        return [default(layer) for layer in range(layers)]
    kinds = layer_kinds(raw, "layer_types", ("full_attention", "sliding_attention"), layers)
    return [kind == "sliding_attention" for kind in kinds]


def layer_kinds(raw: Json, key: str, known: tuple[str, str], layers: int) -> list[str]:
    """A list from the config that must give one of the `known` kinds for each layer."""
    kinds = raw[key]
    is_whole = isinstance(kinds, list | tuple) and len(kinds) == layers
    if not is_whole or any(kind not in known for kind in kinds):
        raise StartupError(
            f"config.json's {key} must give {' or '.join(known)} for each of {layers} layers."
        )
    return list(kinds)


def require(raw: Json, **only: object) -> None:
    """Refuse other values of these keys. transformers ignores them, and would give wrong text."""
    for key, value in only.items():
        if raw.get(key) not in (None, value):
            raise StartupError(f"{raw['model_type']} runs with {key} {value}, not {raw[key]!r}.")


def experts_of(raw: Json) -> MoEConfig:
    count, chosen = size(raw, "num_local_experts", 8), size(raw, "num_experts_per_tok", 2)
    if chosen > count:
        raise StartupError(f"config.json sends each token to {chosen} of only {count} experts.")
    return MoEConfig(
        count=count,
        top_k=chosen,
        intermediate_size=size(raw, "intermediate_size"),
        layers=frozenset(range(size(raw, "num_hidden_layers"))),
    )
