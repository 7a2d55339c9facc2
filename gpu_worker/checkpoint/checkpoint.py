"""Opens a model by name or folder, and learns all that can be known without loading it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpu_worker.checkpoint.config import MALFORMED, DecoderConfig, Json, ModelConfig, read_json
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.checkpoint.families.encoders import ENCODERS, EncoderConfig
from gpu_worker.checkpoint.families.multimodal import text_side
from gpu_worker.checkpoint.families.refusals import NotNative, refuse_missing_mixers
from gpu_worker.checkpoint.fingerprint import fingerprint
from gpu_worker.checkpoint.generation_config import eos_ids, sampling_defaults
from gpu_worker.checkpoint.gguf import architectures
from gpu_worker.checkpoint.gguf.choice import read_choice
from gpu_worker.checkpoint.gguf.file import open_gguf
from gpu_worker.checkpoint.gguf.tensors import GGUFTensors, name_tensors
from gpu_worker.checkpoint.gguf.tokenizer import ending_ids
from gpu_worker.checkpoint.gguf.tokenizer_folder import tokenizer_folder
from gpu_worker.checkpoint.hub import Needs, fetch, fetch_tokenizer
from gpu_worker.checkpoint.longrope import for_context
from gpu_worker.checkpoint.overrides import overridden
from gpu_worker.checkpoint.pooling_config import DenseConfig, PoolingConfig
from gpu_worker.checkpoint.quantization import foreign_kv_scales, read_quantization
from gpu_worker.checkpoint.quantization.scheme import QuantizationConfig
from gpu_worker.checkpoint.task import pools, read_pooling
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path  # or the GGUF file, which stands for one
    tokenizer_folder: Path  # it may hold no tokenizer
    raw_config: Json  # config.json, after --hf-overrides
    config: ModelConfig
    weight_files: tuple[Path, ...]  # none under --load-format dummy
    fingerprint: str  # of the config and the weights
    eos_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, float]  # under the names of `SamplingParams`
    quantization: QuantizationConfig | None = None  # of safetensors weights
    foreign_kv_scales: bool = False  # its scales are for a KV cache in another type than FP8
    gguf: GGUFTensors | None = None
    pooling: PoolingConfig | None = None  # None if it generates


def open_checkpoint(model: str, settings: WorkerSettings) -> Checkpoint:
    """Download what is missing. A model that cannot be served is refused before its weights are."""
    folder, files = fetch_weights(model, settings, lambda at: _read_config(model, at, settings))
    if folder.is_file():
        return _open_gguf(model, folder, settings)
    raw, config, pooling = _read_config(model, folder, settings, files)
    quantization = read_quantization(model, folder, raw)
    side_file = quantization and quantization.side_file
    digest = fingerprint({**raw, "side_file": side_file} if side_file else raw, files)
    return Checkpoint(
        folder=folder,
        tokenizer_folder=_tokenizer_folder(model, folder, settings),
        raw_config=raw,
        config=config,
        weight_files=files,
        fingerprint=_with_pooling(digest, pooling),
        eos_ids=eos_ids(folder, raw, config.vocab_size, settings),
        sampling_defaults=sampling_defaults(folder, settings),
        quantization=quantization,
        foreign_kv_scales=foreign_kv_scales(folder, raw),
        pooling=pooling,
    )


def _with_pooling(digest: str, pooling: PoolingConfig | None) -> str:
    """The length is left out, as --max-model-len is: it changes no vector."""
    if not pooling:
        return digest
    layers = [
        [fingerprint({}, [x.file] if x.file else []), repr(replace(x, file=None))]
        if isinstance(x, DenseConfig)
        else repr(x)
        for x in pooling.layers
    ]
    rest = asdict(replace(pooling, layers=(), max_length=None))
    return fingerprint({**rest, "layers": layers, "model": digest}, ())


def _open_gguf(model: str, path: Path, settings: WorkerSettings) -> Checkpoint:
    file = open_gguf(path)
    try:
        raw: Json = {**architectures.read_config(file), "eos_token_id": ending_ids(file)}
        raw = for_context(overridden(raw, settings.hf_overrides or {}), settings.max_model_len)
        config, pooling = _parse(model, path, raw, settings, None)
    except MALFORMED as error:
        raise StartupError(f"The keys of {path} are malformed ({error}).") from error
    if not isinstance(config, DecoderConfig):
        raise StartupError(
            f"{config.not_native or f'{config.model_type} has no native description.'} It would "
            f"run through transformers' code, which is not given GGUF files."
        )
    tensors, dummy = name_tensors(file, config), settings.load_format == "dummy"
    other = settings.tokenizer not in (None, "", model) and _tokenizer_folder(model, path, settings)
    return Checkpoint(
        folder=path,
        tokenizer_folder=other or tokenizer_folder(file),
        raw_config=raw,
        config=config,
        weight_files=() if dummy else (path,),
        # Random weights take their types from the file.
        fingerprint=_with_pooling(
            fingerprint({**raw, "random": True} if dummy else raw, (path,)), pooling
        ),
        eos_ids=eos_ids(path, raw, config.vocab_size, settings),
        sampling_defaults=sampling_defaults(path, settings, architectures.read_sampling(file)),
        gguf=tensors,
        pooling=pooling,
    )


def fetch_model(model: str, settings: WorkerSettings, needs: Needs) -> Path:
    """Its folder, or its GGUF file."""
    choice = read_choice(model, settings.load_format)
    return fetch(choice.place, settings.revision, needs, settings.download_dir, choice)


def fetch_weights(
    model: str, settings: WorkerSettings, check: Callable[[Path], object]
) -> tuple[Path, tuple[Path, ...]]:
    """Its folder and weight files. `check` sees the folder first, with only the small files."""

    def weight_names(folder: Path) -> list[str]:
        check(folder)
        return [] if settings.load_format == "dummy" else _weight_names(folder)

    if (folder := fetch_model(model, settings, weight_names)).is_file():
        return folder, (folder,)
    files = tuple(folder / name for name in weight_names(folder))
    for file in files:
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a very long name)
            raise StartupError(
                f"{model} has no {file.name}; only safetensors and GGUF weights are read, and "
                f"--load-format dummy runs without any."
            )
    return folder, files


def _tokenizer_folder(model: str, folder: Path, settings: WorkerSettings) -> Path:
    if not settings.tokenizer and not settings.tokenizer_revision:
        return folder
    name = settings.tokenizer or model
    revision = settings.tokenizer_revision or (settings.revision if name == model else None)
    return fetch_tokenizer(name, revision, settings.download_dir)


def _read_config(
    model: str, folder: Path, settings: WorkerSettings, files: Sequence[Path] | None = None
) -> tuple[Json, ModelConfig, PoolingConfig | None]:
    """`files` are the weights, once they have been fetched."""
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise StartupError(
                f"{model} is a LoRA adapter; serve its base model with --enable-lora "
                f"--lora-modules NAME={model}."
            )
        raise StartupError(
            f"{model} has no config.json, so it is not in transformers' format, and no GGUF file."
        )
    raw = overridden(read_json(folder / "config.json"), settings.hf_overrides or {})
    try:
        raw = for_context(raw, settings.max_model_len)
        refuse_missing_mixers(model, raw)
        quantization = read_quantization(model, folder, raw)
        config, pooling = _parse(model, folder, raw, settings, files)
        if quantization and isinstance(config, EncoderConfig):
            raise StartupError(f"{model} is an encoder, so its weights must be stored as floats.")
        if quantization:
            require_native(config, quantization.name)
        return raw, config, pooling
    except MALFORMED as error:
        raise StartupError(f"The config.json of {model} is malformed ({error}).") from error


def require_native(config: ModelConfig, quantization: str) -> None:
    if not isinstance(config, DecoderConfig | EncoderConfig):
        raise StartupError(
            f"{config.not_native or f'{config.model_type} has no native description.'} It would "
            f"run through transformers' code, which takes only float weights, not {quantization}."
        )


def _parse(
    model: str, folder: Path, raw: Json, settings: WorkerSettings, files: Sequence[Path] | None
) -> tuple[ModelConfig, PoolingConfig | None]:
    _refuse_others(model, raw)
    if not pools(raw, folder, files, settings):
        return _parse_generator(model, raw), None
    config = _parse_pooled(model, raw)
    pooling = read_pooling(model, folder, raw, config, settings)
    if pooling.max_length and not settings.max_model_len:
        config = replace(config, max_context=min(config.max_context, pooling.max_length))
    return config, pooling


def _refuse_others(model: str, raw: Json) -> None:
    if "speculators_model_type" in raw:
        raise StartupError(
            f"{model} is a head that drafts for another model; serve that model, with "
            f"--spec-model {model}."
        )
    if not isinstance(raw.get("model_type"), str):
        raise StartupError(f"The config.json of {model} names no model_type.")
    two_way = any(part.get("is_causal") is False for part in (raw, raw.get("text_config") or {}))
    if two_way and raw["model_type"] not in ENCODERS:
        raise StartupError(
            f"{model} attends to later tokens too (is_causal is false), and Octavo's decoders read "
            f"only earlier ones."
        )


def _parse_pooled(model: str, raw: Json) -> DecoderConfig | EncoderConfig:
    model_type, text = raw["model_type"], text_side(raw)
    if encoder := ENCODERS.get(model_type):
        return encoder(raw)
    if not (family := FAMILIES.get(text["model_type"])):
        raise StartupError(
            f"{model} is a {model_type} model. Only {', '.join(ENCODERS)} and the native decoder "
            f"families embed or rerank."
        )
    try:
        return replace(family(text), model_type=model_type)
    except NotNative as reason:
        raise StartupError(f"{reason} Only Octavo's own layers embed or rerank.") from reason


def _parse_generator(model: str, raw: Json) -> ModelConfig:
    model_type, text = raw["model_type"], text_side(raw)
    if not (family := FAMILIES.get(text["model_type"])):
        return _describe_foreign(raw)
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise StartupError(f"{model} is a {architecture}, which does not generate text.")
    try:
        return replace(family(text), model_type=model_type)
    except NotNative as reason:
        try:
            return replace(_describe_foreign(raw), not_native=str(reason))
        except StartupError as error:
            raise StartupError(f"{reason} Nor can transformers' code serve it. {error}") from error


def _describe_foreign(raw: Json) -> ModelConfig:
    # Imported late: transformers' model code takes seconds, which the native families are spared.
    from gpu_worker.checkpoint.transformers_config import describe

    return describe(raw)


def _weight_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map.")
    names = sorted({str(name) for name in weight_map.values()})
    if any(Path(name).name != name for name in names):
        raise StartupError(f"{folder / INDEX_FILE} names a file outside its folder.")
    return names
