"""Decides whether a model generates or pools, and how it pools, from its files and the flags."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_worker.checkpoint import sentence_transformers
from gpu_worker.checkpoint.config import MALFORMED, DecoderConfig, Json, read_json, size
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.checkpoint.families.encoders import ENCODERS, EncoderConfig
from gpu_worker.checkpoint.pooling_config import DenseConfig, Mode, PoolingConfig
from gpu_worker.checkpoint.sentence_transformers import MODULES_FILE, SavedModel
from gpu_worker.checkpoint.tensor_names import is_body_alone
from gpu_worker.checkpoint.weights import tensor_names
from octavo_core.api.limits import INT32_MAX
from octavo_core.errors import StartupError
from octavo_core.protocol.pooling import PoolingSpec, Task
from octavo_core.settings.flags import flag_name
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.saved_files import read_text

_CLASSIFIER = "ForSequenceClassification"
_PLAIN_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
_VLLM_MODES: dict[str, Mode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


def pools(raw: Json, folder: Path, files: Sequence[Path] | None, settings: WorkerSettings) -> bool:
    """`files` are the weights, or None until they have been fetched.

    A whole language model generates, whatever lies beside it. sentence-transformers saves only the
    body of an embedder, which may still call itself a causal language model, as Qwen3's do.
    """
    if settings.runner != "auto" or settings.convert in ("embed", "classify"):
        return settings.runner != "generate"
    architecture = _architecture(raw)
    if architecture.endswith(("ForCausalLM", "ForConditionalGeneration", "HeadModel")):
        embeds = (folder / MODULES_FILE).is_file() and any(folder.glob("*_Pooling/config.json"))
        if files is None or not embeds:
            return False
        return is_body_alone([name for file in files for name in tensor_names(file)])
    if raw.get("model_type") in ENCODERS:
        return not raw.get("is_decoder")
    if architecture.endswith("ForMaskedLM"):  # as all-mpnet was published; it is then refused
        return raw.get("model_type") not in FAMILIES
    return architecture.endswith((_CLASSIFIER, "Model"))


def _architecture(raw: Json) -> str:
    return str((raw.get("architectures") or [""])[0])


def read_pooling(
    model: str,
    folder: Path,
    raw: Json,
    config: DecoderConfig | EncoderConfig,
    settings: WorkerSettings,
) -> PoolingConfig:
    is_encoder = isinstance(config, EncoderConfig)
    if not is_encoder and {"AutoModel", f"AutoModel{_CLASSIFIER}"} & {*(raw.get("auto_map") or ())}:
        raise StartupError(
            f"{model} pools through its own code, which may attend to later tokens too, and is "
            f"never run. If it is causal, give --hf-overrides '{{\"auto_map\": null}}'."
        )
    try:
        # vLLM's recipe for a reranker says all that there is to say.
        recipe = raw.get("classifier_from_token")
        saved = None if recipe else sentence_transformers.open_saved(model, folder)
        pooling = _as_saved(model, folder, raw, config, saved, settings)
        if pooling.spec.task == Task.SCORE:
            pooling = _with_spec(pooling, sigmoid=_has_sigmoid(model, raw, saved))
        pooling = replace(pooling, max_length=_max_length(folder, saved))
        pooling = _with_flags(model, pooling, raw, settings)
    except MALFORMED as error:
        raise StartupError(f"The pooling files of {model} are malformed ({error!r}).") from error
    _check(model, pooling, raw, is_encoder)
    reads_all = not is_encoder and pooling.modes != ("lasttoken",)
    _refuse_flags(model, settings, caches=not (is_encoder or reads_all))
    if pooling.classifier and pooling.modes == ("lasttoken",):
        pooling = _with_spec(pooling, pad_id=_pad_id(raw))
    return _with_spec(pooling, whole_prompts=is_encoder, reads_all_tokens=reads_all)


def _pad_id(raw: Json) -> int | None:
    pad_id = (raw.get("text_config") or raw).get("pad_token_id")
    return pad_id if isinstance(pad_id, int) else None


def _check(model: str, pooling: PoolingConfig, raw: Json, is_encoder: bool) -> None:
    for layer in pooling.layers:
        if isinstance(layer, DenseConfig) and layer.file and not layer.file.is_file():
            raise StartupError(f"There is no {layer.file}; only safetensors weights are read.")
    if pooling.classifier and (labels := _labels(raw)) != 1:
        raise StartupError(f"{model} classifies among {labels} labels; a reranker has one.")
    if is_encoder and pooling.score_tokens:
        raise StartupError(f"{model} is an encoder, which has no next token to score by.")
    if not is_encoder and "cls" in pooling.modes:
        raise StartupError(f"{model} pools its first token, which in a decoder has read no other.")


def _refuse_flags(model: str, settings: WorkerSettings, caches: bool) -> None:
    unused = {
        "spec_model": (settings.max_drafts and settings.spec_model, "generates no tokens"),
        "spec_method": (settings.max_drafts, "generates no tokens"),
        "role": (settings.role != "both", "generates no tokens"),
        "enable_lora": (settings.enable_lora, "takes an adapter only if it is merged in"),
        "kv_offloading_size": (settings.kv_offloading_size and not caches, "reuses no KV"),
        "kv_disk_path": (settings.kv_disk_path and not caches, "reuses no KV"),
    }
    for name, (given, reason) in unused.items():
        if given:
            raise StartupError(f"{model} is a pooling model that {reason}; drop {flag_name(name)}.")


def _as_saved(
    model: str,
    folder: Path,
    raw: Json,
    config: DecoderConfig | EncoderConfig,
    saved: SavedModel | None,
    settings: WorkerSettings,
) -> PoolingConfig:
    is_encoder, architecture = isinstance(config, EncoderConfig), _architecture(raw)
    score = PoolingSpec(task=Task.SCORE, dimensions=1)
    own_head = PoolingConfig(
        spec=score, modes=("cls" if is_encoder else "lasttoken",), classifier=True
    )
    wanted = {"embed": Task.EMBED, "classify": Task.SCORE}.get(settings.convert)
    if saved:
        pooling = sentence_transformers.read_pooling(saved, config.hidden_size, own_head)
        if wanted in (None, pooling.spec.task):
            return pooling
    if wanted == Task.SCORE or (architecture.endswith(_CLASSIFIER) and not wanted):
        if tokens := raw.get("classifier_from_token"):
            return replace(own_head, classifier=False, score_tokens=_score_tokens(tokens))
        return _with_spec(own_head, pair_template=_template_takes_pairs(folder))
    if is_encoder and architecture and not (wanted or architecture.endswith(_PLAIN_ENCODERS)):
        raise StartupError(f"{model} is a {architecture}, which neither embeds nor reranks.")
    # As sentence-transformers pools an encoder, and as vLLM does a decoder.
    spec = PoolingSpec(task=Task.EMBED, dimensions=config.hidden_size, normalize=not is_encoder)
    return PoolingConfig(spec=spec, modes=("mean" if is_encoder else "lasttoken",))


def _score_tokens(tokens: object) -> tuple[str, ...]:
    """vLLM lists the token for "no" first."""
    if not (isinstance(tokens, list) and len(tokens) <= 2 and {*map(type, tokens)} == {str}):
        raise StartupError(f'classifier_from_token must be like ["no", "yes"], not {tokens!r}.')
    return tuple(reversed(tokens))


def _template_takes_pairs(folder: Path) -> bool:
    file = folder / "chat_template.jinja"
    text = read_text(file) if file.is_file() else _tokenizer_config(folder).get("chat_template")
    return all(re.search(f"[\"']{role}[\"']", str(text)) for role in ("query", "document"))


def _tokenizer_config(folder: Path) -> Json:
    return read_json(file) if (file := folder / "tokenizer_config.json").is_file() else {}


def _labels(raw: Json) -> int:
    return size(raw, "num_labels", len(raw.get("id2label") or ()) or 2)


def _has_sigmoid(model: str, raw: Json, saved: SavedModel | None) -> bool:
    name = (
        (saved.activation if saved else None)
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if not (match := re.fullmatch(r"torch\..*\.(Sigmoid|Identity)", name)):
        raise StartupError(f"{model} puts its score through {name}; Octavo has only a sigmoid.")
    return match[1] == "Sigmoid"


def _max_length(folder: Path, saved: SavedModel | None) -> int | None:
    length = (saved and saved.max_length) or _tokenizer_config(folder).get("model_max_length")
    if length is not None and length < 2:
        raise ValueError(f"a length of {length} tokens")
    return None if length is None else int(min(length, INT32_MAX))


def _with_flags(
    model: str, pooling: PoolingConfig, raw: Json, settings: WorkerSettings
) -> PoolingConfig:
    spec, given = pooling.spec, settings.pooler
    if given.pooling_type:
        if len(pooling.modes) > 1 or (pooling.classifier and pooling.modes == ("cls",)):
            raise StartupError(f"--pooler-config cannot change the pooling_type of {model}.")
        pooling = replace(pooling, modes=(_VLLM_MODES[given.pooling_type],))
    if given.use_activation is not None:
        name = "normalize" if spec.task == Task.EMBED else "sigmoid"
        pooling = _with_spec(pooling, **{name: given.use_activation})
    if (dimensions := given.dimensions or spec.dimensions) > spec.dimensions:
        raise StartupError(
            f"--pooler-config asks for {dimensions} dimensions, and {model} has {spec.dimensions}."
        )
    if settings.load_format == "dummy":
        layers = (
            replace(x, file=None) if isinstance(x, DenseConfig) else x for x in pooling.layers
        )
        pooling = replace(pooling, layers=tuple(layers))
    cuts = [int(each) for each in raw.get("matryoshka_dimensions") or ()]
    templated = spec.pair_template or (spec.task == Task.SCORE and bool(settings.chat_template))
    return _with_spec(
        pooling,
        dimensions=dimensions,
        matryoshka_dimensions=tuple(each for each in cuts if each <= dimensions),
        pair_template=templated,
    )


def _with_spec(pooling: PoolingConfig, **changes: Any) -> PoolingConfig:
    return replace(pooling, spec=replace(pooling.spec, **changes))
