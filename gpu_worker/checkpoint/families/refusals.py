"""The two ways in which a config may lie outside what Octavo's own layers compute."""

from gpu_worker.checkpoint.config import Json
from octavo_core.errors import StartupError


class NotNative(StartupError):
    """A family's setting is valid, and no layer of ours has it. transformers' code may."""


_SPARSE = "sparse attention, in which an indexer picks the tokens to read"
# Keys that only these architectures have, so that their successors are known too.
_MISSING_MIXERS = {
    "mamba_num_heads": "Mamba-2 layers",
    "index_topk": _SPARSE,
    "indexer_budget": _SPARSE,
}


def refuse_missing_mixers(model: str, raw: Json) -> None:
    """These need a kind of cache that neither our layers nor the transformers backend keep."""
    for part in (raw, raw.get("text_config") or {}):
        for key, mixer in _MISSING_MIXERS.items():
            if part.get(key):
                raise StartupError(
                    f"{model} is not supported: its architecture {raw.get('model_type')!r} has "
                    f"{mixer}."
                )
