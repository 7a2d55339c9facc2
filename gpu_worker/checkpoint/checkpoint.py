"""Opens a model by name or folder, and learns all that can be known without loading it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_worker.checkpoint.config import Json, ModelConfig
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.checkpoint.fingerprint import fingerprint
from gpu_worker.checkpoint.hub import SMALL_FILES, fetch
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path  # it holds the tokenizer's files too, if there are any
    config: ModelConfig
    weight_files: tuple[Path, ...]  # none under --load-format dummy
    fingerprint: str  # of the config and the weights
    eos_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, float]  # under the names of `SamplingParams`


def open_checkpoint(model: str, settings: WorkerSettings) -> Checkpoint:
    """Download what is missing. A model that cannot be served is refused before its weights are."""
    folder = fetch(model, settings.revision, SMALL_FILES, progress=False)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json, so it is not in transformers' format.")
    raw = _read_json(folder / "config.json")
    config = _parse_config(model, folder, raw)
    files = () if settings.load_format == "dummy" else _weight_files(model, folder)
    generation_file = folder / "generation_config.json"
    generation = _read_json(generation_file) if generation_file.is_file() else {}
    return Checkpoint(
        folder=folder,
        config=config,
        weight_files=files,
        fingerprint=fingerprint(raw, files),
        eos_ids=_eos_ids(config.vocab_size, raw, raw.get("text_config") or {}, generation),
        sampling_defaults=_sampling_defaults(generation),
    )


def _read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}).") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def _parse_config(model: str, folder: Path, raw: Json) -> ModelConfig:
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise StartupError(
            f"{model} is quantised{f' with {method}' if method else ''}, which is not supported; "
            f"use its float32, bfloat16 or float16 original."
        )
    model_type = raw.get("model_type")
    if not isinstance(model_type, str):
        raise StartupError(f"The config.json of {model} names no model_type.")
    try:
        for architecture in raw.get("architectures") or ():
            if model_type in FAMILIES and not architecture.endswith("ForCausalLM"):
                raise StartupError(f"{model} is a {architecture}, which does not generate text.")
        if model_type in FAMILIES:
            return FAMILIES[model_type](raw)
    except (TypeError, AttributeError) as error:
        raise StartupError(f"The config.json of {model} is malformed ({error}).") from error
    # Imported late: transformers' model code takes seconds, which the native families are spared.
    from gpu_worker.checkpoint.transformers_config import describe

    return describe(folder, raw)


def _weight_files(model: str, folder: Path) -> tuple[Path, ...]:
    names = [SINGLE_FILE]
    if (folder / INDEX_FILE).is_file() and not (folder / SINGLE_FILE).is_file():
        weight_map = _read_json(folder / INDEX_FILE).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise StartupError(f"{folder / INDEX_FILE} has no weight_map.")
        names = sorted({str(name) for name in weight_map.values()})
    if any(Path(name).name != name for name in names):
        raise StartupError(f"{folder / INDEX_FILE} names a file outside its folder.")
    if not all((folder / name).is_file() for name in names):
        # A snapshot's folder is named for its commit, which holds even if the branch moves on.
        fetch(model, folder.name, names, progress=True)
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(
                f"{model} has no {name}; only safetensors weights are read, and "
                f"--load-format dummy runs without any."
            )
    return tuple(folder / name for name in names)


def _eos_ids(vocab_size: int, *configs: Json) -> tuple[int, ...]:
    found: set[int] = set()
    for config in configs:
        ids = config.get("eos_token_id")
        ids = ids if isinstance(ids, list) else [ids]
        found.update(token for token in ids if type(token) is int and 0 <= token < vocab_size)
    return tuple(sorted(found))


def _sampling_defaults(generation: Json) -> dict[str, float]:
    return {
        key: generation[key] for key in SAMPLING_KEYS if type(generation.get(key)) in (int, float)
    }
