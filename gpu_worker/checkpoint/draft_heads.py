"""The configs of heads that draft from a model's hidden states.

A multi-token prediction (MTP) head ships in the model's own checkpoint, and is one more layer of
the model's kind. An EAGLE-3 head is trained afterwards, and has a checkpoint of its own in the
format of the `speculators` library.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DecoderConfig,
    Json,
    LayerConfig,
    ModelConfig,
    published_dtype,
    size,
)
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.checkpoint.families.common import sliding_layers
from gpu_worker.checkpoint.families.multimodal import text_side
from octavo_core.errors import StartupError

EAGLE3_LAYER_TYPES = ("llama", "qwen3")
_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True, kw_only=True)
class MTPConfig:
    """A multi-token head's layer, and the names of its modules in the checkpoint."""

    decoder: DecoderConfig  # of the model that it ships with
    layer: LayerConfig
    layer_name: str
    token_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    copies: tuple[str, ...] = ()  # of the model's embedding and LM head, which are not read
    aux_layers: tuple[int, ...] = ()  # it reads only the model's final hidden state


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    decoder: DecoderConfig  # of its own layers
    aux_layers: tuple[int, ...]  # of the model, whose inputs it reads
    draft_vocab_size: int
    norm_before_fc: bool  # one norm over those inputs side by side
    fc_norm: bool  # or one for each
    norm_before_residual: bool  # the residual stream starts from the normed hidden state
    norm_output: bool  # a later draft reads the hidden state from after the final norm


@dataclass(frozen=True)
class HeadCheckpoint:
    folder: Path
    config: MTPConfig | Eagle3Config
    weight_files: tuple[Path, ...]  # none under --load-format dummy
    source: Checkpoint | None = None  # the model that a multi-token head is stored with


def _deepseek_mtp(raw: Json, config: DecoderConfig) -> MTPConfig | None:
    """Stored as the layer after the model's last. GLM's is the same."""
    if not config.mtp_layers:
        return None
    name = f"model.layers.{config.layers}"
    return MTPConfig(
        decoder=config,
        layer=LayerConfig(mixer=config.mixers[-1], mlp=config.experts or config.mlps[-1]),
        layer_name=name,
        token_norm=f"{name}.enorm",
        hidden_norm=f"{name}.hnorm",
        projection=f"{name}.eh_proj",
        final_norm=f"{name}.shared_head.norm",
        copies=(f"{name}.embed_tokens", f"{name}.shared_head.head"),
    )


def _qwen_mtp(raw: Json, config: DecoderConfig) -> MTPConfig | None:
    """Its layer has attention, though most of the model's are recurrent."""
    attention = [mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig)]
    if not attention or not raw.get("mtp_num_hidden_layers", 1):
        return None
    if raw.get("mtp_use_dedicated_embeddings"):
        raise StartupError("A multi-token head with mtp_use_dedicated_embeddings is not supported.")
    return MTPConfig(
        decoder=config,
        layer=LayerConfig(mixer=attention[-1], mlp=config.experts or config.mlps[-1]),
        layer_name="mtp.layers.0",
        token_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )


MTP_FAMILIES: dict[str, Callable[[Json, DecoderConfig], MTPConfig | None]] = {
    "deepseek_v3": _deepseek_mtp,
    "glm4_moe": _deepseek_mtp,
    "glm4_moe_lite": _deepseek_mtp,
    "qwen3_5_moe_text": _qwen_mtp,
    "qwen3_5_text": _qwen_mtp,
    "qwen3_next": _qwen_mtp,
}


def read_mtp(raw: Json, config: DecoderConfig) -> MTPConfig | None:
    """None if the model's config.json calls for no head. Of several, the first makes all drafts."""
    text = text_side(raw)
    family = MTP_FAMILIES.get(text["model_type"])
    return family(text, config) if family else None


def is_head(raw: Json) -> bool:
    """Whether a checkpoint holds only a head, be it one that can draft here or not."""
    keys = ("speculators_model_type", "draft_vocab_size")
    return any(key in raw for key in keys) or raw.get("model_type") in _ASSISTANTS


def read_eagle3(name: str, raw: Json, target: DecoderConfig) -> Eagle3Config:
    """A key that is left out takes the value that `speculators` gives it."""
    if raw.get("model_type") in _ASSISTANTS:
        raise StartupError(
            f"{name} is a Gemma 4 assistant, which drafts from the model's own KV and is not "
            f"supported; use an EAGLE-3 head, a draft model or --spec-method ngram."
        )
    if (kind := raw.get("speculators_model_type")) != "eagle3":
        found = f"a {kind} speculator" if kind else "not in the speculators format"
        raise StartupError(
            f"{name} is {found}, and only EAGLE-3 heads in that format can draft; "
            f"`speculators convert` turns other EAGLE-3 checkpoints into it."
        )
    decoder = _eagle3_layers(name, raw.get("transformer_layer_config") or {})
    if size(raw, "target_hidden_size", decoder.hidden_size) != decoder.hidden_size:
        raise StartupError(
            f"{name} has a target_hidden_size other than its own hidden_size, which is not "
            f"supported."
        )
    check_fit(name, decoder, target)
    config = Eagle3Config(
        decoder=replace(decoder, dtype=published_dtype(raw)),  # which is given outside its layers
        aux_layers=_aux_layers(name, raw.get("eagle_aux_hidden_state_layer_ids"), target.layers),
        draft_vocab_size=size(raw, "draft_vocab_size", 32000),
        norm_before_fc=bool(raw.get("norm_before_fc")),
        fc_norm=bool(raw.get("fc_norm")),
        norm_before_residual=bool(raw.get("norm_before_residual")),
        norm_output=bool(raw.get("norm_output")),
    )
    if config.norm_before_fc and config.fc_norm:
        raise StartupError(f"{name} sets both norm_before_fc and fc_norm.")
    if config.draft_vocab_size > target.vocab_size:
        raise StartupError(f"{name} has a draft_vocab_size above the model's vocab_size.")
    return config


def check_fit(name: str, head: ModelConfig, target: DecoderConfig) -> None:
    for key in ("hidden_size", "vocab_size"):
        if (own := getattr(head, key)) != (wanted := getattr(target, key)):
            raise StartupError(
                f"{name} was made for another model: its {key} is {own}, and the model's {wanted}."
            )


def _eagle3_layers(name: str, raw: Json) -> DecoderConfig:
    raw = {"model_type": "qwen3", **raw}
    if raw["model_type"] not in EAGLE3_LAYER_TYPES:
        raise StartupError(
            f"{name} has layers of type {raw['model_type']!r}; those of an EAGLE-3 head can be "
            f"{' or '.join(EAGLE3_LAYER_TYPES)}."
        )
    try:
        config = FAMILIES[raw["model_type"]](raw)
    except StartupError as error:  # else it would seem to be about the model
        raise StartupError(f"The layers of {name} cannot be built. {error}") from error
    # There a window follows from `layer_types` alone, whichever the family.
    window = size(raw, "sliding_window") if raw.get("sliding_window") else None
    slides = sliding_layers(raw, lambda layer: config.mixers[layer].window is not None)
    mixers = [
        replace(mixer, window=window if sliding else None)
        for mixer, sliding in zip(config.mixers, slides, strict=True)
    ]
    return replace(config, mixers=tuple(mixers))


def _aux_layers(name: str, given: object, layers: int) -> tuple[int, ...]:
    """`layers` itself stands for the output of the last layer."""
    ids = given or [2, layers // 2, layers - 3]
    if (
        not isinstance(ids, list)
        or any(type(index) is not int or not 0 <= index <= layers for index in ids)
        or len(set(ids)) < len(ids)
    ):
        raise StartupError(
            f"{name} reads layers {ids} (eagle_aux_hidden_state_layer_ids), which must be distinct "
            f"and from 0 to the model's {layers}."
        )
    return tuple(sorted(ids))
