"""The vision sides that are served: which of transformers' classes each has, and how they join.

A `processor` here is transformers' own, with its `image_processor`, and a `config` is the whole
model's. `inputs` are what the image processor gives for one image.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_worker.checkpoint.config import Json
from gpu_worker.multimodal.pixels import Piece


@dataclass(frozen=True, slots=True)
class Sizes:
    piece: int  # the most embeddings in one
    pieces: int  # the most in an image
    patches: int  # that the tower reads for each embedding
    side: int  # pixels along one embedding, in a picture that is not resized


@dataclass(frozen=True, kw_only=True)
class Family:
    processor: str
    image_processor: str  # its folder in transformers, and the start of its class's name
    modules: tuple[str, ...]  # of the model, that make embeddings
    # Settings of the image processor, each with the one in `vision_config` that it must equal.
    shared: Mapping[str, str] = field(default_factory=dict)
    defaults: Json = field(default_factory=dict)  # that the processor gives its image processor
    renamed: Mapping[str, str] = field(default_factory=dict)  # starts of tensors' published names

    def settings(self, stated: Json) -> Json:
        """For the image processor."""
        return stated

    def processor_settings(self, sizes: Sizes) -> Json:
        return {}

    def sizes(self, images: Any, config: Any) -> Sizes:
        raise NotImplementedError

    def pieces(self, inputs: Any) -> list[Piece]:
        raise NotImplementedError

    def around(self, processor: Any) -> tuple[str, str]:
        """What the chat template writes on each side of the processor's image token."""
        return "", ""

    def grid(self, images: Any, inputs: Any) -> tuple[int, ...]:
        return ()


class _SmolVLM(Family):
    """Square tiles, and then the whole picture as one more."""

    def processor_settings(self, sizes: Sizes) -> Json:
        return {"image_seq_len": sizes.piece}

    def sizes(self, images: Any, config: Any) -> Sizes:
        tile = images.max_image_size["longest_edge"]
        patch, scale = config.vision_config.patch_size, config.scale_factor
        if (patches := tile // patch) % scale:  # the tower skips any pixels past the last
            raise ValueError(f"max_image_size is {patches} patches, and not a multiple of {scale}")
        tiles = math.ceil(images.size["longest_edge"] / tile) ** 2
        pieces = tiles + 1 if images.do_image_splitting and tiles > 1 else 1
        return Sizes((patches // scale) ** 2, pieces, scale**2, patch * scale)

    def pieces(self, inputs: Any) -> list[Piece]:
        return [{"pixel_values": tile[None, None]} for tile in inputs["pixel_values"][0]]


class _Qwen(Family):
    """One piece, of the picture's own shape."""

    def sizes(self, images: Any, config: Any) -> Sizes:
        side = images.patch_size * images.merge_size
        return Sizes(max(images.size["longest_edge"] // side**2, 1), 1, images.merge_size**2, side)

    def pieces(self, inputs: Any) -> list[Piece]:
        return [{name: inputs[name] for name in ("pixel_values", "image_grid_thw")}]

    def around(self, processor: Any) -> tuple[str, str]:
        return "<|vision_start|>", "<|vision_end|>"

    def grid(self, images: Any, inputs: Any) -> tuple[int, ...]:
        return tuple((inputs["image_grid_thw"][0, 1:] // images.merge_size).tolist())


class _Gemma3(Family):
    """The picture as a square, and then any crops of it."""

    def processor_settings(self, sizes: Sizes) -> Json:
        return {"image_seq_length": sizes.piece}

    def sizes(self, images: Any, config: Any) -> Sizes:
        piece, size = config.mm_tokens_per_image, config.vision_config.image_size
        if (images.size["height"], images.size["width"]) != (size, size):
            raise ValueError(f"size must be {size} by {size}, as the tower's is")
        crops = images.pan_and_scan_max_num_crops if images.do_pan_and_scan else 0
        patches = (size // config.vision_config.patch_size) ** 2
        return Sizes(piece, 1 + crops, patches // piece, size // math.isqrt(piece))

    def pieces(self, inputs: Any) -> list[Piece]:
        return [{"pixel_values": crop[None]} for crop in inputs["pixel_values"]]


class _Gemma4(Family):
    """One piece, of the picture's own shape and a fixed area."""

    def sizes(self, images: Any, config: Any) -> Sizes:
        pooled = images.pooling_kernel_size
        return Sizes(images.max_soft_tokens, 1, pooled**2, images.patch_size * pooled)

    def pieces(self, inputs: Any) -> list[Piece]:
        return [{name: inputs[name] for name in ("pixel_values", "image_position_ids")}]


class _Gemma4Unified(_Gemma4):
    """Its own image processor needs torchvision. That is Gemma 4's, with each square of patches
    that would be pooled as one large patch."""

    def settings(self, stated: Json) -> Json:
        side = stated.get("patch_size", 16) * stated.get("pooling_kernel_size", 3)
        return {**stated, "patch_size": side, "pooling_kernel_size": 1}


def _qwen(processor: str) -> Family:
    shared = {name: name for name in ("patch_size", "temporal_patch_size")}
    return _Qwen(
        processor=processor,
        image_processor="qwen2_vl.Qwen2VL",
        modules=("visual",),
        shared=shared | {"merge_size": "spatial_merge_size"},
    )


def _smolvlm(image_processor: str) -> Family:
    return _SmolVLM(
        processor="Idefics3Processor",  # SmolVLM's writes the same, and needs a package for video
        image_processor=image_processor,
        modules=("vision_model", "connector"),
        defaults={"return_row_col_info": True},
    )


FAMILIES = {
    "gemma3": _Gemma3(
        processor="Gemma3Processor",
        image_processor="gemma3.Gemma3",
        modules=("vision_tower", "multi_modal_projector"),
        defaults={
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
        renamed={"vision_tower.vision_model.": "vision_tower."},
    ),
    "gemma4": _Gemma4(
        processor="Gemma4Processor",
        image_processor="gemma4.Gemma4",
        modules=("vision_tower", "embed_vision"),
        shared={name: name for name in ("patch_size", "pooling_kernel_size")},
    ),
    "gemma4_unified": _Gemma4Unified(
        processor="Gemma4UnifiedProcessor",
        image_processor="gemma4.Gemma4",
        modules=("embed_vision",),
        shared={"patch_size": "model_patch_size"},
        renamed={
            "vision_embedder.": "embed_vision.",
            "embed_vision.embedding_": "embed_vision.multimodal_embedder.embedding_",
        },
    ),
    "idefics3": _smolvlm("idefics3.Idefics3"),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor"),
    "qwen3_5": _qwen("Qwen3VLProcessor"),
    "qwen3_5_moe": _qwen("Qwen3VLProcessor"),
    "qwen3_vl": _qwen("Qwen3VLProcessor"),
    "qwen3_vl_moe": _qwen("Qwen3VLProcessor"),
    "smolvlm": _smolvlm("smolvlm.SmolVLM"),
}
