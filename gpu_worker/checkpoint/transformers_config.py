"""Decides from its config whether a model outside the native families can be served."""

from copy import deepcopy
from threading import Lock
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from gpu_worker.checkpoint import hub
from gpu_worker.checkpoint.config import HeadShape, Json, ModelConfig, published_dtype
from octavo_core.errors import StartupError

ORDINARY_LAYERS = {"full_attention", "sliding_attention"}
UNSTATED_CONTEXT = 2048
# While transformers builds a model, it swaps out its weight tying and torch's default type for the
# whole process. Two threads that overlapped would leave them so.
BUILDING = Lock()


def unsupported(model_type: str, reason: str) -> StartupError:
    return StartupError(f"The architecture {model_type!r} is not supported: {reason}.")


def first_line(error: Exception) -> str:
    """transformers' errors run to paragraphs."""
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".:")


def parse(raw: Json) -> Any:
    """transformers' own object for a config."""
    name = raw["model_type"]
    if name not in CONFIG_MAPPING:
        raise unsupported(
            name, "transformers does not know it, and a model's own code is never run"
        )
    floats = deepcopy(dict(raw))
    # Quantised weights never reach its code, so this can only describe scales for the KV cache.
    for part in (floats, floats.get("text_config") or {}):
        part.pop("quantization_config", None)
    try:
        return CONFIG_MAPPING[name].from_dict(floats)
    except Exception as error:  # its validators raise many kinds
        raise unsupported(name, f"transformers rejects its config ({first_line(error)})") from error


def auto_class(config: Any) -> Any:
    """Some multimodal models have no class for their text side alone."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


@hub.offline()
def describe(raw: Json) -> ModelConfig:
    name, config = raw["model_type"], parse(raw)
    if reason := _obstacle(config):
        raise unsupported(name, reason)
    text = config.get_text_config()
    # A config whose layers differ raises if it is asked for one size.
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    first, *others = dict.fromkeys(_head_shape(layer) for layer in layers)
    return ModelConfig(
        model_type=name,
        vocab_size=text.vocab_size,
        max_context=_max_context(text),
        dtype=published_dtype({**(raw.get("text_config") or {}), **raw}),
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_dim=first.head_dim,
        other_heads=tuple(others),
    )


def _head_shape(layer: Any) -> HeadShape:
    heads = getattr(layer, "num_attention_heads", None) or 1
    return HeadShape(
        heads,
        kv_heads=getattr(layer, "num_key_value_heads", None) or heads,
        head_dim=getattr(layer, "head_dim", None) or layer.hidden_size // heads,
    )


def _obstacle(config: Any) -> str | None:
    kind, text = type(config), config.get_text_config()
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    model_class = next((mapping[kind] for mapping in mappings if kind in mapping), None)
    if config.is_encoder_decoder or model_class is None:
        return "it is not a decoder-only language model"
    saved_as = config.architectures or []
    generators = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if saved_as and model_class.__name__ not in saved_as and not saved_as[0].endswith(generators):
        return f"a {saved_as[0]} does not generate text"
    if unusual := set(getattr(text, "layer_types", None) or ()) - ORDINARY_LAYERS:
        return f"it has layers of type {', '.join(sorted(unusual))}"
    if not model_class.is_backend_compatible():
        return "its code in transformers does not let attention be replaced"
    return None


def _max_context(text: Any) -> int:
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length transformers switches frequencies for the whole batch, which would
        # change other requests and spoil every cached key.
        return int(rope["original_max_position_embeddings"])
    context = int(getattr(text, "max_position_embeddings", None) or UNSTATED_CONTEXT)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or context
        return max(context, int(trained * rope["factor"]))
    return context
