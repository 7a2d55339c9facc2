"""The keys of config.json that most families share."""

from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DecoderConfig,
    Json,
    MoEConfig,
    number,
    published_dtype,
    size,
)
from gpu_worker.checkpoint.families.rope import read_rope
from octavo_core.errors import StartupError


def decoder(raw: Json) -> DecoderConfig:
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
    rope = read_rope(raw, context)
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


def windowed(raw: Json, first_sliding: int = 0) -> tuple[AttentionConfig, ...]:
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
