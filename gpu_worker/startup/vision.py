"""Decides whether a replica takes images. One that cannot still serves text, and says why."""

import logging
from typing import TYPE_CHECKING, NamedTuple

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import DecoderConfig, Json, read_json
from gpu_worker.distributed.group import Group
from gpu_worker.multimodal.families import FAMILIES
from gpu_worker.multimodal.pixels import TextOnly
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gpu_worker.multimodal.vision import Vision

logger = logging.getLogger(__name__)

# By llama.cpp's names, since a Qwen3-VL file is read as a Qwen3.
_GGUF_TEXT_SIDES = ("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")


class VisionSide(NamedTuple):
    vision: "Vision | None" = None
    no_images: str = ""  # why a model that could take images is served without


TEXT_MODEL = VisionSide()


def load_vision(
    checkpoint: Checkpoint,
    settings: WorkerSettings,
    tokenizer: Tokenizer | None,
    group: Group,
    device: torch.device,
    dtype: torch.dtype,
) -> VisionSide:
    """Every rank calls this at once. If one cannot take images, none does."""
    if checkpoint.pooling or not _has_vision_side(checkpoint):
        return TEXT_MODEL
    vision, reason = None, _switched_off(settings)
    if not (chosen := bool(reason)):
        try:
            vision = _open(checkpoint, settings, tokenizer, dtype)
            vision.load(group, device)
        except TextOnly as error:
            reason = str(error)
    if not (reason := next(filter(None, group.gather(reason)), "")):
        return VisionSide(vision)
    if group.rank == 0:
        level = logging.INFO if chosen else logging.WARNING
        logger.log(level, "The model is served without images: %s.", reason)
    return VisionSide(None, reason)


def may_take_images(checkpoint: Checkpoint, settings: WorkerSettings) -> bool:
    """As far as is known before `load_vision`."""
    wanted = not (checkpoint.pooling or checkpoint.gguf or _switched_off(settings))
    return wanted and _has_vision_side(checkpoint)


def _has_vision_side(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf:
        return checkpoint.gguf.file.get("general.architecture") in _GGUF_TEXT_SIDES
    model_type, raw = checkpoint.config.model_type, checkpoint.raw_config
    return raw.get("vision_config", {} if model_type in FAMILIES else None) is not None


def _switched_off(settings: WorkerSettings) -> str:
    if settings.language_model_only:
        return "it was started with --language-model-only"
    return "--limit-mm-per-prompt allows none" if settings.max_images == 0 else ""


def _open(
    checkpoint: Checkpoint,
    settings: WorkerSettings,
    tokenizer: Tokenizer | None,
    dtype: torch.dtype,
) -> "Vision":
    config = checkpoint.config
    if checkpoint.gguf:
        raise TextOnly("a GGUF file holds no vision tower")
    if config.model_type not in FAMILIES:
        raise TextOnly(f"the vision tower of {config.model_type} is not supported")
    if not isinstance(config, DecoderConfig):
        raise TextOnly("its text side runs through transformers' code")
    if config.no_images:
        raise TextOnly(config.no_images)
    if tokenizer is None:
        raise TextOnly("it has no tokenizer")
    stated = _processor_settings(checkpoint)
    try:
        # Imported late: it takes seconds, and a text model needs no Pillow.
        from gpu_worker.multimodal.vision import Vision
    except ImportError as error:
        raise TextOnly(f"a package is missing ({error})") from error
    return Vision(checkpoint, stated, settings, tokenizer, dtype)


def _processor_settings(checkpoint: Checkpoint) -> Json:
    """Where transformers looks, and then with the tokenizer, as a fine-tune may lack them."""
    try:
        for folder in checkpoint.folder, checkpoint.tokenizer_folder:
            whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
            if whole.is_file() and (nested := read_json(whole).get("image_processor")):
                return nested  # type: ignore[no-any-return]
            if own.is_file():
                return read_json(own)
    except StartupError as error:
        raise TextOnly(str(error).rstrip(".")) from error
    raise TextOnly("it has no preprocessor_config.json")


def step_budget(wanted: int, vision: "Vision | None") -> int:
    """A piece whose tokens attend both ways is computed in one step."""
    if not (vision and vision.spec.bidirectional and vision.largest_piece > wanted):
        return wanted
    logger.info(
        "An image's %d tokens attend to each other, so --max-num-batched-tokens is that.",
        vision.largest_piece,
    )
    return vision.largest_piece
