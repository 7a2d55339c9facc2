"""What generation_config.json says: where a reply ends, and the default sampling settings."""

import logging
from pathlib import Path

from gpu_worker.checkpoint.config import Json, read_json
from octavo_core.api.sampling_params import SCALAR_FIELDS
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

FILE = "generation_config.json"
# transformers' names, and those of `SamplingParams`.
DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
# These change what transformers generates, unless they have this value or none.
NOT_APPLIED = {
    "num_beams": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}
_BOUNDS = {field.name: field.metadata for field in SCALAR_FIELDS}


def eos_ids(
    folder: Path, config: Json, vocab_size: int, settings: WorkerSettings
) -> tuple[int, ...]:
    """As in transformers, the generation config replaces config.json, whose ids may be stale."""
    for sources in (
        [settings.override_generation_config or {}],
        [_read(_chosen_folder(folder, settings))],
        [_read(folder)],
        [config, config.get("text_config") or {}],
    ):
        named = [source.get("eos_token_id") for source in sources]
        ids = [token for each in named for token in (each if isinstance(each, list) else [each])]
        if found := {token for token in ids if type(token) is int and 0 <= token < vocab_size}:
            return tuple(sorted(found))
    return ()


def sampling_defaults(
    folder: Path, settings: WorkerSettings, own: Json | None = None
) -> dict[str, float]:
    """`own` is for a model that keeps these settings in another file."""
    overrides = settings.override_generation_config or {}
    _check_overrides(overrides)
    stored = {} if settings.generation_config == "vllm" else _read(_chosen_folder(folder, settings))
    if own is not None and settings.generation_config == "auto":
        stored = own
    given = {**stored, **overrides}
    if given.get("do_sample") is False and (
        "do_sample" in overrides or "temperature" not in overrides
    ):
        given["temperature"] = 0
    passed_over = [
        *(key for key, neutral in NOT_APPLIED.items() if given.get(key) not in (None, neutral)),
        *(key for key in DEFAULTS if given.get(key) is not None and not _is_valid(key, given[key])),
    ]
    if passed_over:
        logger.warning("These settings of %s are not applied: %s.", FILE, ", ".join(passed_over))
    return {name: given[key] for key, name in DEFAULTS.items() if _is_valid(key, given.get(key))}


def _chosen_folder(folder: Path, settings: WorkerSettings) -> Path:
    if settings.generation_config in ("auto", "vllm"):
        return folder
    chosen = Path(settings.generation_config).expanduser()
    if not (chosen / FILE).is_file():
        raise StartupError(
            f"--generation-config must be auto, vllm or a folder that holds {FILE}, not "
            f"{settings.generation_config!r}."
        )
    return chosen


def _read(folder: Path) -> Json:
    return read_json(folder / FILE) if (folder / FILE).is_file() else {}


def _is_valid(key: str, value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return bool(_BOUNDS[DEFAULTS[key]]["least"] <= value <= _BOUNDS[DEFAULTS[key]]["most"])


def _check_overrides(overrides: Json) -> None:
    known = (*DEFAULTS, "do_sample", "eos_token_id")
    for key, value in overrides.items():
        if key not in known:
            raise StartupError(
                f"--override-generation-config cannot set {key!r}; it takes {', '.join(known)}."
            )
        if key in DEFAULTS and value is not None and not _is_valid(key, value):
            bounds = _BOUNDS[DEFAULTS[key]]
            raise StartupError(
                f"--override-generation-config needs a {key} from {bounds['least']} to "
                f"{bounds['most']}, not {value!r}."
            )
