"""The `ModelSpec`: a replica's identity, and all else that a router needs to serve it."""

import hashlib
import json
import logging

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.sentence_transformers import MODULES_FILE
from gpu_worker.checkpoint.tokenizer_cache import cached_bundle
from gpu_worker.kv_cache.float8 import kv_dtype_of
from gpu_worker.quantization.format import Format
from gpu_worker.startup.vision import TEXT_MODEL, VisionSide
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def tokenizer_bundle(checkpoint: Checkpoint, settings: WorkerSettings) -> bytes:
    template, pooling = settings.chat_template, checkpoint.pooling
    if template is None and pooling:
        template = pooling.template
    for_encoder = bool(pooling and pooling.spec.whole_prompts)
    return cached_bundle(checkpoint.tokenizer_folder, template, for_encoder)


def describe_model(
    *,
    name: str,
    checkpoint: Checkpoint,
    bundle: bytes,
    tokenizer: Tokenizer | None,
    dtype: torch.dtype,
    format: Format | None,
    settings: WorkerSettings,
    max_model_len: int,
    side: VisionSide = TEXT_MODEL,
) -> ModelSpec:
    """The identity leaves out the device, the parallel layout and drafts, which change no token."""
    vocab_size = checkpoint.config.vocab_size
    eos_ids = {*checkpoint.eos_ids, *(tokenizer.eos_ids if tokenizer else ())}
    digest = hashlib.sha256(bundle).hexdigest() if bundle else ""
    template_kwargs = _template_kwargs(checkpoint, settings)
    traits = {
        "checkpoint": checkpoint.fingerprint,  # the weights, the config and the pooling
        "tokenizer": digest,  # the template too
        "dtype": str(dtype),
        "block_size": settings.block_size,
        "eos_ids": sorted(eos_ids),
        "sampling_defaults": dict(checkpoint.sampling_defaults),
        **_optional_traits(format, kv_dtype_of(settings), side, template_kwargs),
    }
    return ModelSpec(
        name=name,
        identity=hashlib.sha256(json.dumps(traits, sort_keys=True).encode()).hexdigest()[:32],
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        block_size=settings.block_size,
        eos_ids=tuple(sorted(token for token in eos_ids if token < vocab_size)),
        sampling_defaults=checkpoint.sampling_defaults,
        tokenizer_digest=digest,
        aliases=settings.served_model_alias,
        template_kwargs=template_kwargs,
        images=side.vision.spec if side.vision else None,
        no_images=side.no_images,
        pooling=checkpoint.pooling.spec if checkpoint.pooling else None,
    )


def _optional_traits(
    format: Format | None, kv_dtype: torch.dtype | None, side: VisionSide, template_kwargs: str
) -> dict[str, object]:
    """Each is left out unless it is in use, so that a new one changes no other model's identity."""
    traits: dict[str, object] = {}
    if format:
        traits["quantization"] = format.name
    if kv_dtype:
        traits["kv_dtype"] = str(kv_dtype)
    if side.vision:
        traits["images"] = side.vision.processor_settings
    if template_kwargs:
        traits["template_kwargs"] = template_kwargs
    return traits


def _template_kwargs(checkpoint: Checkpoint, settings: WorkerSettings) -> str:
    saved = checkpoint.pooling.template_kwargs if checkpoint.pooling else {}
    defaults = {**saved, **(settings.default_chat_template_kwargs or {})}
    return json.dumps(defaults, sort_keys=True) if defaults else ""


def log_task(checkpoint: Checkpoint, model: ModelSpec) -> None:
    has_modules = (checkpoint.folder / MODULES_FILE).is_file()
    if checkpoint.pooling:
        logger.info("%s", checkpoint.pooling)
        if model.task == Task.EMBED and not has_modules:
            logger.warning(
                "No %s says how it was trained to pool; see --pooler-config.", MODULES_FILE
            )
        return
    if has_modules:
        logger.warning("It generates text. To follow its %s, give --runner pooling.", MODULES_FILE)
    found = ", ".join(f"{name} {value}" for name, value in model.sampling_defaults.items())
    logger.info(
        "Sampling settings come from the request, then generation_config.json (%s), then the "
        "neutral defaults (temperature 1, no truncation, no penalty).",
        found or "which sets none",
    )
