"""Reads `adapter_config.json`: which modules an adapter changes, at what rank and by what scale.

peft gains settings with each release, and many change what the weights mean. So a setting is either
known here, or off, or the adapter is refused.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from gpu_worker.lora.sources import CONFIG_FILE
from octavo_core.errors import StartupError
from octavo_core.runtime.cgroup import available_memory

MAX_CONFIG_BYTES = 2**22
MATCH_SECONDS = 1.0
_PLAIN = re.compile(r"[\w.]*")

# They describe the adapter, or only shape its training. A bias shows among the tensors.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type"),
    *("bias", "fan_in_fan_out", "inference_mode", "lora_dropout", "merge_weights"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
    *("unsloth_load_in_4bit", "unsloth_training_method"),
}
_READ = {
    *("peft_type", "init_lora_weights", "r", "lora_alpha", "use_rslora"),
    *("rank_pattern", "alpha_pattern", "target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying", "peft_version"),
}
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules trained beside the adapter",
    "lora_bias": "a bias in the adapter",
    "trainable_token_indices": "trained or new tokens",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
}
# Ways to start training that leave the base alone. PiSSA, OLoRA, LoftQ and others subtract from it.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterError(StartupError):
    """An adapter cannot be served as it was trained. The message is for whoever gave it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PeftConfig:
    """Its methods take a module by the name that it had in training."""

    rank: int
    alpha: float
    rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    target_modules: str | list[str] | None  # a regular expression, or the ends of names
    target_parameters: list[str]  # the ends of names of weights, such as a router's
    exclude_modules: str | list[str] | None
    layers: list[int]  # none means all
    layers_pattern: list[str]
    tied: bool  # the embedding's pair serves the head too, and is saved under both names
    versioned: bool  # peft has saved its version since 0.18

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, self._key(module), self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _by_pattern(self.alpha_pattern, self._key(module), self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would give the module a pair. Left unset, it goes by the model's family."""
        wanted = self.target_modules
        if self._key(module) != module:
            return True
        if self.exclude_modules and _names(self.exclude_modules, module):
            return False
        if wanted is None or wanted == "all-linear":
            return bool(wanted) or not self.target_parameters
        if isinstance(wanted, str) or module in wanted or not self.layers:
            return _names(wanted, module)
        return _names(wanted, module) and self._layer_of(module) in self.layers

    def _key(self, module: str) -> str:
        """Patterns see the name of the weight, where that is what was targeted."""
        return f"{module}.weight" if _names(self.target_parameters, f"{module}.weight") else module

    def _layer_of(self, module: str) -> int | None:
        for stack in self.layers_pattern or [r"[^.]*"]:
            if found := _match(rf"(?:.*?\.)??(?:{stack})\.(?P<layer>\d+)\..*", module):
                return int(found["layer"])
        return None


def read_config(folder: Path) -> PeftConfig:
    try:
        raw = json.loads(read_file(folder / CONFIG_FILE, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{CONFIG_FILE} is not valid JSON ({error}).") from error
    if not isinstance(raw, dict):
        raise AdapterError(f"{CONFIG_FILE} must hold a JSON object.")
    _refuse_variants(raw)

    def get(key: str, default: Any, valid: Callable[[Any], bool], kind: str) -> Any:
        if (value := raw.get(key)) is None:
            return default
        if not valid(value):
            raise AdapterError(f"{key} in {CONFIG_FILE} must be {kind}, not {value!r:.80}.")
        return value

    names = _one_or_many(lambda each: isinstance(each, str)), "a string or a list of them"
    numbers = _one_or_many(lambda each: type(each) is int), "a number or a list of them"
    switch = (lambda value: value in (True, False)), "true or false"
    return PeftConfig(
        rank=get("r", 8, _is_rank, "a whole number above 0"),
        alpha=get("lora_alpha", 8, _is_finite, "a finite number"),
        rslora=get("use_rslora", False, *switch),
        rank_pattern=get("rank_pattern", {}, _map_to(_is_rank), "a map to whole numbers above 0"),
        alpha_pattern=get("alpha_pattern", {}, _map_to(_is_finite), "a map to finite numbers"),
        target_modules=get("target_modules", None, *names),
        target_parameters=_listed(get("target_parameters", [], *names)),
        exclude_modules=get("exclude_modules", None, *names),
        layers=_listed(get("layers_to_transform", [], *numbers)),
        layers_pattern=_listed(get("layers_pattern", [], *names) or []),
        tied=get("ensure_weight_tying", False, *switch),
        versioned=bool(raw.get("peft_version")),
    )


def read_file(path: Path, most_bytes: int) -> bytes:
    """A copy, since a mapped file could change between its digest and its use."""
    try:
        if not path.is_file():
            raise AdapterError(f"The adapter's folder has no {path.name}.")
        if (size := path.stat().st_size) > most_bytes:
            raise AdapterError(f"{path.name} has {size:,} bytes, and the limit is {most_bytes:,}.")
        # Its bytes and what is parsed from them are held at once. Running out kills the replica.
        if 2 * size > (available := available_memory(all_file_cache=True)):
            raise AdapterError(
                f"{path.name} has {size:,} bytes. Reading it takes twice that, and the worker has "
                f"{available:,} bytes of memory left."
            )
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise AdapterError(f"{path.name} cannot be read ({error.strerror}).") from error


def _refuse_variants(raw: Mapping[str, Any]) -> None:
    if (kind := raw.get("peft_type")) != "LORA":
        raise AdapterError(f"The adapter's peft_type is {kind!r:.80}, and only LORA is served.")
    if (start := raw.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise AdapterError(
            f"The adapter's init_lora_weights is {start!r:.80}, so it was trained on changed base "
            f"weights. Save it with peft's path_initial_model_for_weight_conversion."
        )
    for key, value in raw.items():
        if not value or key in _IGNORED or key in _READ:
            continue
        if key in _REFUSED:
            raise AdapterError(
                f"The adapter sets {key} ({_REFUSED[key]}), which is not supported. Merge it into "
                f"its base with peft, and serve that as a model."
            )
        raise AdapterError(
            f"The adapter sets {key:.80}, which may change its output and is not supported."
        )


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    """The value of the first pattern that matches the name's end, from a dot on."""
    for pattern, value in values.items():
        # There may be one plain name for each module, and most are soon ruled out.
        if _PLAIN.fullmatch(pattern) and not all(part in module for part in pattern.split(".")):
            continue
        if _match(rf"(?:.*\.)?(?:{pattern})", module):
            return value
    return default


def _names(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return bool(_match(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _match(pattern: str, module: str) -> Any:
    """The standard library's matching could hold up every thread of the worker for ever."""
    try:
        return regex.fullmatch(pattern, module, timeout=MATCH_SECONDS, concurrent=True)
    except (regex.error, TimeoutError, RecursionError) as error:
        raise AdapterError(
            f"A pattern in {CONFIG_FILE} cannot be matched ({error}): {pattern:.200}"
        ) from error


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _one_or_many(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(valid, _listed(value)))


def _map_to(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
