"""Layers ask for tensors by the names that a text model has. A multimodal one nests those."""

import re
from collections.abc import Collection

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"

# The second is how Gemma 3 and Mistral 3 were published, and the first is transformers' own.
_NESTED = re.compile(r"^(?:model\.(?:language|text)_model\.|language_model\.(?=model\.|lm_head\.))")
_BODY = ("embed_tokens", "layers.", "norm.", "per_layer_")


def text_name(stored: str) -> str:
    # Saving Kimi K2.5, transformers gives the text side's layers the vision tower's name for them.
    stored = stored.replace("language_model.model.blocks.", "language_model.model.layers.")
    return _NESTED.sub("model." if stored.startswith("model.") else "", stored)


def decoder_name(stored: str) -> str:
    """A decoder with a tied head may be saved as its body alone."""
    inner = stored.removeprefix("language_model.")
    return f"model.{inner}" if inner.startswith(_BODY) else text_name(stored)


def is_body_alone(stored: Collection[str]) -> bool:
    """Whether these are the tensors of transformers' `AutoModel`, which predicts no token."""
    modules = {name.removeprefix("language_model.").partition(".")[0] for name in stored}
    return "embed_tokens" in modules and HEAD not in modules


def stored_names(name: str) -> tuple[str, ...]:
    """All that have this `decoder_name`. A config may call a module by any of them."""
    nested = [name.replace("model.", f"model.{side}_model.", 1) for side in ("language", "text")]
    bodies = (each.removeprefix("model.") for each in (name, nested[0]))
    return name, f"language_model.{name}", *nested, *bodies
