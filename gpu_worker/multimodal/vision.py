"""A checkpoint's vision side on one rank: its processor, its tower, and the limits that follow."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.metadata import version

import torch
from transformers import AutoConfig

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.config import DecoderConfig, Json
from gpu_worker.checkpoint.hub import offline
from gpu_worker.checkpoint.weights import DummyWeights, StoredWeights
from gpu_worker.distributed.group import Group
from gpu_worker.multimodal.decoding import ImageDecoder
from gpu_worker.multimodal.encoder import ImageEncoder
from gpu_worker.multimodal.encoder_cache import EncoderCache
from gpu_worker.multimodal.families import FAMILIES
from gpu_worker.multimodal.pixels import BrokenImage, Pixels, TextOnly
from gpu_worker.multimodal.processor import Processor, overridden
from gpu_worker.multimodal.store import PixelStore
from gpu_worker.multimodal.tower import Tower, tower_name
from gpu_worker.platform.device import is_cuda_fault, is_out_of_memory
from octavo_core.api.limits import MAX_IMAGES
from octavo_core.errors import StartupError
from octavo_core.protocol.images import EncoderSpec, ImageSpec
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer, load_with_transformers

logger = logging.getLogger(__name__)

# The encoder cache has room for the largest image, for two steps, and for this many embeddings.
MIN_CACHE_TOKENS = 8192


class Vision:
    """Every rank has one. Only the first of an attention rank loads the tower and decodes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        stated: Json,
        settings: WorkerSettings,
        tokenizer: Tokenizer,
        dtype: torch.dtype,
    ) -> None:
        """`stated` are the checkpoint's settings of its image processor. Raises `TextOnly`."""
        self._checkpoint, self._settings = checkpoint, settings
        raw = deepcopy(dict(checkpoint.raw_config))
        raw.pop("audio_config", None)  # no sound is taken, and Gemma 4's tower for it refuses SDPA
        self._family = family = FAMILIES[raw["model_type"]]
        with _or_text_only("transformers cannot build its vision tower"), offline():
            self._config = AutoConfig.for_model(**raw)
            self._tower = Tower(family, self._config, dtype)
        self.deepstack = self._tower.deepstack
        self.processor_settings = stated
        with _or_text_only("its image processor is unusable"):
            named = load_with_transformers(checkpoint.tokenizer_folder)
            self._processor = _tried(Processor(family, self._config, named, stated), tokenizer)
        if changes := settings.mm_processor_kwargs:
            try:
                self.processor_settings = changed = overridden(family, stated, changes)
                self._processor = _tried(Processor(family, self._config, named, changed), tokenizer)
            except Exception as error:
                raise StartupError(
                    f"The image processor refuses --mm-processor-kwargs ({_sentence(error)})."
                ) from error
        self.spec = ImageSpec(
            placeholder=self._processor.placeholder,
            token_id=self._processor.token_id,
            max_per_prompt=settings.max_images or MAX_IMAGES,
            bidirectional=isinstance(checkpoint.config, DecoderConfig)
            and checkpoint.config.two_way,
        )
        self.largest_piece = self._processor.sizes.piece

    def load(self, group: Group, device: torch.device) -> None:
        """Raises `TextOnly`."""
        self._group, self._device = group, device
        if not group.leads:
            return
        files, dtype, started = self._checkpoint.weight_files, self._tower.dtype, time.monotonic()
        with _or_text_only("its vision tower cannot be loaded"):
            self._tower.load(
                StoredWeights(files, device, dtype, lambda name: tower_name(self._family, name))
                if files
                else DummyWeights(device, dtype)
            )
            if device.type == "cuda":  # a CPU would take many seconds over it
                self._tower(self._processor.sample(1).pieces[:1])
        logger.info(
            "Loaded the vision tower in %.1f s. --language-model-only would spare its %.2f GiB.",
            time.monotonic() - started,
            self._tower.parameters * dtype.itemsize / 2**30,
        )

    def limits(self, budget: int, context: int) -> EncoderSpec:
        """A step's encoding takes about the arithmetic of its `budget` of text."""
        sizes, text = self._processor.sizes, self._config.text_config
        per_token = 12 * text.num_hidden_layers * text.hidden_size**2  # a usual decoder's weights
        affordable = budget * per_token // (self._tower.parameters * sizes.patches)
        largest = min(sizes.piece * sizes.pieces, context)
        return EncoderSpec(
            step_tokens=max(1, min(budget, affordable)),
            cache_tokens=max(largest, 2 * budget, MIN_CACHE_TOKENS),
        )

    def store(self, limits: EncoderSpec, context: int) -> PixelStore | None:
        """On a rank with a tower."""
        decoder = ImageDecoder()

        def process(data: bytes) -> Pixels:
            with decoder.picture(data) as picture:
                return _fitting(self._processor(picture), limits, context)

        capacity = int(self._settings.mm_processor_cache_gb * 2**30)
        return PixelStore(process, capacity) if self._group.leads else None

    def encoder_cache(self, store: PixelStore | None) -> EncoderCache | None:
        """On the first stage. Later ones are sent their embeddings."""
        encoder = ImageEncoder(store.pixels, self._tower) if store else None
        return None if self._group.pp_rank else EncoderCache(encoder, self._group, self._empty)

    def cache_bytes(self, budget: int, context: int) -> int:
        """With the rows that a step gathers, which every stage has."""
        rows = budget + (0 if self._group.pp_rank else self.limits(budget, context).cache_tokens)
        return rows * self._tower.width * self._tower.dtype.itemsize

    def profile_run(self, budget: int, context: int) -> None:
        """Take as much memory as the encoding of any step will."""
        if not self._group.leads:
            return
        sample = self._processor.sample(min(self.largest_piece, context))
        count = max(1, self.limits(budget, context).step_tokens // sample.expansion.lengths[0])
        try:
            self._tower(sample.pieces[:1] * count)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The GPU has too little memory left to encode an image of "
                f"{sample.expansion.lengths[0]:,} tokens, so allow fewer with "
                f"--mm-processor-kwargs, or none with --language-model-only."
            ) from error

    def _empty(self, length: int) -> torch.Tensor:
        return torch.empty(length, self._tower.width, dtype=self._tower.dtype, device=self._device)


def _tried(processor: Processor, tokenizer: Tokenizer) -> Processor:
    """The routers' tokenizer must find the image's tokens in its text."""
    expansion = processor.sample(1).expansion
    ids = tokenizer.encode(expansion.text, add_special_tokens=False)
    if ids.count(processor.token_id) != sum(expansion.lengths):
        raise ValueError(f"the tokenizer does not spell the image token {processor.token_id}")
    return processor


def _fitting(pixels: Pixels, limits: EncoderSpec, context: int) -> Pixels:
    count = sum(pixels.expansion.lengths)
    if count >= context:
        limit = f"the context is {context:,} (--max-model-len)"
    elif count > limits.cache_tokens:
        limit = f"the encoder cache holds {limits.cache_tokens:,}"
    else:
        return pixels
    raise BrokenImage(
        f"takes {count:,} tokens, and {limit}; scale it down, or have --mm-processor-kwargs do so"
    )


@contextmanager
def _or_text_only(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers may raise anything at a file that it dislikes
        if is_cuda_fault(error):
            raise
        cause = "there is too little memory" if is_out_of_memory(error) else _sentence(error)
        raise TextOnly(f"{what} ({cause})") from error


def _sentence(error: Exception) -> str:
    if isinstance(error, ImportError):  # before 5.23, Gemma 4's processor may need torchvision
        return f"transformers {version('transformers')} cannot import it, so upgrade that"
    text = " ".join(str(error).split()).rstrip(".")[:300]
    plain = isinstance(error, ValueError | StartupError | BrokenImage)
    return text if plain else f"{type(error).__name__}: {text}"
