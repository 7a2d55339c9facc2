"""BERT, and RoBERTa and XLM-R, which differ from it only in how they number positions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_worker.checkpoint.config import Json, ModelConfig, number, published_dtype, size
from octavo_core.errors import StartupError

# Whether each name is GELU's tanh approximation.
_GELUS = {"gelu": False, "gelu_new": True, "gelu_fast": True, "gelu_pytorch_tanh": True}
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    hidden_size: int
    intermediate_size: int
    layers: int
    norm_eps: float
    approximate_gelu: bool
    positions: int  # rows of the table
    token_types: int
    # RoBERTa gives this token the position of its id, and counts the others from the next.
    padding_id: int | None = None


def bert(raw: Json) -> EncoderConfig:
    _refuse_variants(raw)
    hidden, heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    if hidden % heads:
        raise StartupError(f"config.json's {heads} heads do not divide its hidden_size, {hidden}.")
    positions = size(raw, "max_position_embeddings", 512)
    return EncoderConfig(
        model_type=raw["model_type"],
        vocab_size=size(raw, "vocab_size"),
        max_context=positions,
        dtype=published_dtype(raw),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        hidden_size=hidden,
        intermediate_size=size(raw, "intermediate_size"),
        layers=size(raw, "num_hidden_layers"),
        norm_eps=number(raw, "layer_norm_eps", 1e-12),
        approximate_gelu=_GELUS[raw.get("hidden_act", "gelu")],
        positions=positions,
        token_types=size(raw, "type_vocab_size", 2),
    )


def roberta(raw: Json) -> EncoderConfig:
    config, padding = bert(raw), raw.get("pad_token_id", 1)
    if not isinstance(padding, int) or not 0 <= padding < config.positions - 1:
        raise StartupError(
            f"config.json's pad_token_id is {padding!r}, but {config.model_type} counts its "
            f"{config.positions} positions from that."
        )
    return replace(config, padding_id=padding, max_context=config.positions - padding - 1)


def _refuse_variants(raw: Json) -> None:
    for key, default, served in (
        ("hidden_act", "gelu", list(_GELUS)),
        ("position_embedding_type", "absolute", ["absolute"]),
        ("is_decoder", False, [False]),
    ):
        if raw.get(key, default) not in served:
            raise StartupError(
                f"config.json's {key} is {raw[key]!r}, and Octavo's {raw['model_type']} has "
                f"{' or '.join(map(repr, served))}."
            )


def encoder_name(stored: str) -> str:
    """The name in a base model of today. One with a head nests its body."""
    module, dot, leaf = re.sub(r"^(bert|roberta)\.", "", stored).rpartition(".")
    return module + dot + _OLD_NORM_NAMES.get(leaf, leaf)


ENCODERS: dict[str, Callable[[Json], EncoderConfig]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}
