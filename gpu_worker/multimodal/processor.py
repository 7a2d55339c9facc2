"""transformers' processor for a model: it resizes a picture, and says what text stands for it."""

import logging
import re
from importlib import import_module
from typing import Any

import transformers
from PIL import Image

from gpu_worker.checkpoint.config import Json
from gpu_worker.multimodal.families import Family
from gpu_worker.multimodal.pixels import BrokenImage, Pixels
from octavo_core.protocol.images import Expansion

logger = logging.getLogger(__name__)


class Processor:
    """Any thread may call it."""

    def __init__(self, family: Family, config: Any, tokenizer: Any, settings: Json) -> None:
        """`settings` are for the image processor. If they are wrong, it may raise anything."""
        self._family = family
        self._options = {
            name: default if settings.get(name) is None else settings[name]
            for name, default in family.defaults.items()
        }
        kind = _image_processor(family)
        self._images = images = kind(**{**family.settings(settings), **self._options})
        for name, other in family.shared.items():
            if (own := getattr(images, name)) != (due := getattr(config.vision_config, other)):
                raise ValueError(f"its {name} is {own!r}, and the tower's is {due}")
        self.sizes = family.sizes(images, config)
        self.token_id: int = config.image_token_id
        if self.token_id >= config.text_config.vocab_size:
            raise ValueError(f"the image token {self.token_id} is outside the model's vocabulary")
        if (token := tokenizer.convert_ids_to_tokens(self.token_id)) is None:
            raise ValueError(f"the tokenizer has no image token {self.token_id}")
        self._token, self._runs = token, re.compile(f"(?:{re.escape(token)})+")
        options = family.processor_settings(self.sizes)
        self._processor = _for_images(family.processor, images, tokenizer, options)
        self._before, self._after = family.around(self._processor)
        self.placeholder: str = self._before + self._processor.image_token + self._after

    def __call__(self, picture: Image.Image) -> Pixels:
        try:
            inputs = self._images([picture], return_tensors="pt", **self._options)
        except ValueError as error:
            shape = f"{picture.width} by {picture.height} pixels"
            raise BrokenImage(
                f"is {shape}, which the model's processor refuses ({error})"
            ) from None
        text = self._before + self._processor.replace_image_token(inputs, 0) + self._after
        lengths = tuple(len(run) // len(self._token) for run in self._runs.findall(text))
        pieces = tuple(self._family.pieces(inputs))
        if len(pieces) != len(lengths):
            raise BrokenImage(f"has {len(pieces)} pieces, but {len(lengths)} runs of {self._token}")
        grid = self._family.grid(self._images, inputs)
        return Pixels(Expansion(text=text, lengths=lengths, grid=grid), pieces)

    def sample(self, embeddings: int) -> Pixels:
        """Of a blank square. Where sizes vary, its piece has about so many embeddings, or fewer."""
        side = int(embeddings**0.5) * self.sizes.side
        return self(Image.new("RGB", (side, side), "white"))


def _image_processor(family: Family) -> Any:
    """Always of the Pillow backend, so that replicas agree: torchvision resizes differently.

    It is taken from its module, as some releases hide it wrongly when torchvision is missing.
    """
    folder, name = family.image_processor.split(".")
    module = import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")
    return getattr(module, f"{name}ImageProcessorPil")


def _for_images(name: str, images: Any, tokenizer: Any, options: Json) -> Any:
    """A processor without its parts for video and sound, which need torchvision."""

    class ForImages(getattr(transformers, name)):  # type: ignore[misc]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    parts = dict.fromkeys(ForImages.get_attributes())
    processor = ForImages(**parts | {"image_processor": images, "tokenizer": tokenizer}, **options)
    processor.tokenizer = None  # it has read its tokens, and a large one takes hundreds of MB
    return processor


def overridden(family: Family, stated: Json, changes: Json) -> Json:
    """The settings under --mm-processor-kwargs. As in vLLM, those for other models are skipped."""
    changes = {**changes, **changes.get("images_kwargs", {})}
    changes.pop("images_kwargs", None)
    known = _image_processor(family).valid_kwargs.__annotations__
    if unknown := sorted(changes.keys() - known.keys()):
        logger.warning(
            "--mm-processor-kwargs has %s, which this model's image processor does not take.",
            ", ".join(unknown),
        )
    settings = {**stated, **{name: changes[name] for name in changes.keys() & known.keys()}}
    if isinstance(size := changes.get("size"), dict):
        # A size may be given in part. Qwen's was published under two other names, which win.
        settings["size"] = {**(stated.get("size") or {}), **size}
        for name, edge in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
            if edge in size and name not in changes:
                settings.pop(name, None)
    return settings
