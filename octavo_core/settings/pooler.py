"""What --pooler-config holds, under the names that vLLM has had for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo_core.errors import StartupError

_OLD_NAMES = {
    "seq_pooling_type": "pooling_type",
    "normalize": "use_activation",
    "activation": "use_activation",
    "softmax": "use_activation",
}
_TAKES: dict[str, tuple[str, Callable[[object], bool]]] = {
    "pooling_type": ("CLS, LAST or MEAN", lambda value: value in ("CLS", "LAST", "MEAN")),
    "use_activation": ("true or false", lambda value: isinstance(value, bool)),
    "dimensions": ("a positive whole number", lambda value: type(value) is int and value > 0),
}


@dataclass(frozen=True, kw_only=True)
class PoolerOverrides:
    """None leaves a thing as the model's files have it."""

    pooling_type: str | None = None
    use_activation: bool | None = None  # normalise an embedding, or squash a score
    dimensions: int | None = None


def parse_pooler_config(given: Mapping[str, Any]) -> PoolerOverrides:
    values = {}
    for key, value in given.items():
        name = _OLD_NAMES.get(key, key)
        if value is None or (value is False and name not in _TAKES):
            continue
        if name not in _TAKES:
            raise StartupError(f"--pooler-config has no {key}; it takes {', '.join(_TAKES)}.")
        wanted, fits = _TAKES[name]
        if not fits(value):
            raise StartupError(f"{key} in --pooler-config must be {wanted}, not {value!r}.")
        values[name] = value
    return PoolerOverrides(**values)
