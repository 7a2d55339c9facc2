"""Opens a draft model or a head, and refuses one that was made for another model."""

from pathlib import Path
from typing import Literal

import torch

from gpu_worker.checkpoint import draft_heads
from gpu_worker.checkpoint.checkpoint import (
    Checkpoint,
    fetch_model,
    fetch_weights,
    open_checkpoint,
)
from gpu_worker.checkpoint.config import MALFORMED, DecoderConfig, read_json
from gpu_worker.checkpoint.draft_heads import Eagle3Config, HeadCheckpoint
from gpu_worker.checkpoint.quantization import read_quantization
from gpu_worker.checkpoint.tokenizer_cache import cached_bundle
from gpu_worker.checkpoint.weights import StoredWeights
from gpu_worker.distributed.group import Group
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer


def open_draft(name: str, settings: WorkerSettings, tokenizer: Tokenizer | None) -> Checkpoint:
    """Vocabularies may differ in their padding. Without tokenizers there is nothing to compare."""
    draft = open_checkpoint(name, _shared(settings))
    bundle = cached_bundle(draft.tokenizer_folder)
    if tokenizer is not None and bundle:
        own = Tokenizer(bundle)
        drafted = range(draft.config.vocab_size)
        if any(own.token_bytes(token) != tokenizer.token_bytes(token) for token in drafted):
            raise StartupError(
                f"{name} has another tokenizer than the model it would draft for, so choose "
                f"another --spec-model or use --spec-method ngram."
            )
    return draft


def open_head(
    name: str, target: Checkpoint, settings: WorkerSettings, group: Group
) -> HeadCheckpoint | None:
    """None unless the settings draft with a head. Every rank calls this at once."""
    method, other = settings.spec_method, settings.spec_model
    if not settings.max_drafts or method in ("ngram", "draft_model"):
        return None
    # Only the first rank need have the files of a draft model.
    if method == "auto" and not group.gather(group.rank == 0 and _is_head(settings))[0]:
        return None
    if not isinstance(target.config, DecoderConfig):
        raise StartupError(
            f"{name} runs through transformers' code, for which no head can draft; use "
            f"--spec-method ngram or a draft model."
        )
    if method == "mtp" and other in (None, name):
        return _open_mtp(name, target, target.config)
    if method != "mtp" or _is_head(settings):
        return _open_eagle3(str(other), target.config, _shared(settings))
    return _open_mtp(str(other), open_checkpoint(str(other), _shared(settings)), target.config)


def _shared(settings: WorkerSettings) -> WorkerSettings:
    load_format: Literal["auto", "dummy"] = "dummy" if settings.load_format == "dummy" else "auto"
    return WorkerSettings(
        runner="generate", load_format=load_format, download_dir=settings.download_dir
    )


def _is_head(settings: WorkerSettings) -> bool:
    folder = fetch_model(str(settings.spec_model), _shared(settings), lambda _: ["config.json"])
    path = folder / "config.json"
    return path.is_file() and draft_heads.is_head(read_json(path))


def _open_mtp(name: str, source: Checkpoint, target: DecoderConfig) -> HeadCheckpoint:
    advice = "use --spec-method ngram, a draft model or an EAGLE-3 head"
    if source.gguf:
        raise StartupError(f"{name} is GGUF, from which no multi-token head is read, so {advice}.")
    config, files = source.config, source.weight_files
    head = isinstance(config, DecoderConfig) and draft_heads.read_mtp(source.raw_config, config)
    if not head:
        raise StartupError(
            f"{name} has no multi-token head that Octavo can run (those of Qwen3.5, Qwen3-Next, "
            f"DeepSeek V3 and GLM-4 MoE), so {advice}."
        )
    draft_heads.check_fit(name, config, target)
    wanted, cpu = f"{head.projection}.weight", torch.device("cpu")
    if files and not StoredWeights(files, cpu, torch.float32).has_matrix(head.projection):
        raise StartupError(
            f"{name} was saved without its multi-token head (it has no {wanted}), so give a "
            f"checkpoint that has it as --spec-model, or {advice}."
        )
    return HeadCheckpoint(source.folder, head, files, source)


def _open_eagle3(name: str, target: DecoderConfig, settings: WorkerSettings) -> HeadCheckpoint:
    def read_config(folder: Path) -> Eagle3Config:
        if folder.is_file():
            raise StartupError(f"{name} is a GGUF file, and an EAGLE-3 head must be safetensors.")
        raw = read_json(folder / "config.json")
        try:
            if quantization := read_quantization(name, folder, raw):
                raise StartupError(
                    f"{name} is quantised with {quantization.name}, and an EAGLE-3 head's weights "
                    f"must be floats."
                )
            return draft_heads.read_eagle3(name, raw, target)
        except MALFORMED as error:
            raise StartupError(f"The config.json of {name} is malformed ({error}).") from error

    folder, files = fetch_weights(name, settings, read_config)
    return HeadCheckpoint(folder, read_config(folder), files)
