"""Small random vision models with their processors, pictures, and transformers' answers.

folder = write_vision_checkpoint(tmp_path, "qwen3_vl")
reference = Reference(folder)
inputs = reference.inputs([user(picture(60, 40), "What is this?")])
reference.greedy(inputs, 8)
"""

import ast
import io
import json
import math
import random
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin
from transformers.utils import logging

from octavo_core.protocol.hashing import image_digest
from octavo_core.protocol.images import EncoderChanges, ImageFile, ImagePiece
from tests.support.checkpoints import FAMILIES, PLAIN, SIZES, randomize

_VIT = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 32, "intermediate_size": 24, "depth": 3, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 4, "out_hidden_size": SIZES["hidden_size"]}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 36}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_AUDIO |= {"output_proj_dims": 8}
_TWO_WAY = {"use_bidirectional_attention": "vision"}

# Each kind has its special tokens, what its template writes for an image, and its processors.
_SMOL = {
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"},
    "ids": {"image_token_id": "<image>"},
    "written": "<image>",
    # Tiles of 4 tokens: up to 2 by 2, and the whole picture.
    "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
    "config": {"scale_factor": 2, "pad_token_id": None},
    "vision": _VIT | {"image_size": 16},
    "text": FAMILIES["llama"] | {"model_type": "llama"},
}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "ids": {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    | {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    # A token for each 8 by 8 pixels, 40 at most.
    "pixels": {"patch_size": 4, "size": {"shortest_edge": 2 * 64, "longest_edge": 40 * 64}},
    "classes": ("Qwen2VLImageProcessor", "Qwen3VLProcessor"),
}
_QWEN3_VL = _QWEN | {"vision": _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}}
_QWEN3_5 = _QWEN | {"vision": _QWEN3_VIT}
_PARTIAL_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_PARTIAL_MROPE = {"rope_parameters": _PARTIAL_MROPE | {"mrope_section": [3, 3, 2]}}
_GEMMA4 = {
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"video_token": "<|video|>", "audio_token": "<|audio|>"}
    | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "ids": {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    | {"video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
    "written": "<|image|>",
    "pixels": {"patch_size": 4, "max_soft_tokens": 70},  # the fewest that it allows
    "classes": ("Gemma4ImageProcessor", "Gemma4Processor"),
    "model_type": "gemma4",
}
_DENSE_GEMMA4 = {
    key: value for key, value in FAMILIES["gemma4"].items() if not ("expert" in key or "moe" in key)
}
del _DENSE_GEMMA4["hidden_size_per_layer_input"]
KINDS = {
    "idefics3": _SMOL | {"classes": ("Idefics3ImageProcessor", "Idefics3Processor")},
    "smolvlm": _SMOL | {"classes": ("SmolVLMImageProcessor", "SmolVLMProcessor")},
    "qwen2_5_vl": _QWEN
    | {"vision": _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}}
    | {"classes": ("Qwen2VLImageProcessor", "Qwen2_5_VLProcessor")},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_5": _QWEN3_5 | {"text": FAMILIES["qwen3_5"] | _PARTIAL_MROPE},
    "qwen3_5_moe": _QWEN3_5 | {"text": FAMILIES["qwen3_5_moe"] | _PARTIAL_MROPE},
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
        "ids": {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>"}
        | {"eoi_token_index": "<end_of_image>"},
        "written": "<start_of_image>",
        "pixels": {"size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 16},  # more than its window
        "config": {"mm_tokens_per_image": 16},
        "vision": _VIT | {"image_size": 32, "vision_use_head": False},
        "classes": ("Gemma3ImageProcessor", "Gemma3Processor"),
    },
    # As 26B-A4B, which attends both ways in an image, and as E2B, with per-layer inputs and audio.
    "gemma4": _GEMMA4
    | {"vision": _GEMMA4_VIT | {"standardize": True}, "text": FAMILIES["gemma4"] | _TWO_WAY},
    "gemma4_e2b": _GEMMA4
    | {"vision": _GEMMA4_VIT | {"use_clipped_linears": True}, "config": {"audio_config": _AUDIO}}
    | {"text": FAMILIES["gemma4_text"] | {"pad_token_id": 0, "vocab_size_per_layer_input": 320}},
    "gemma4_unified": _GEMMA4
    | {"model_type": "gemma4_unified", "text": _DENSE_GEMMA4 | _TWO_WAY}
    | {"vision": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}}
    | {"classes": ("Gemma4UnifiedImageProcessor", "Gemma4UnifiedProcessor")},
}
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}WRITTEN{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"
)


def write_vision_checkpoint(folder, kind, *, seed=0, pixels=None, vision=None, **text):
    """`pixels` changes settings of the image processor, `vision` of the tower, others the text."""
    logging.disable_progress_bar()
    if kind.startswith("gemma4"):  # earlier releases' processor may need torchvision
        pytest.importorskip("transformers", minversion="5.23")
    folder, about = Path(folder), KINDS[kind]
    tokenizer = byte_tokenizer(about)
    tokenizer.save_pretrained(folder)
    sizes = SIZES | {"vocab_size": 320, "max_position_embeddings": 512}
    sizes["tie_word_embeddings"] = False  # or a random Gemma would only repeat its last token
    text = sizes | (about.get("text") or FAMILIES[kind]) | text
    settings = {"text_config": text, "vision_config": about["vision"] | (vision or {})}
    settings |= {key: text[key] for key in text.keys() & {"tie_word_embeddings"}}
    settings |= {key: tokenizer.convert_tokens_to_ids(each) for key, each in about["ids"].items()}
    settings |= about.get("config", {})
    config = AutoConfig.for_model(about.get("model_type", kind), **deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config, **PLAIN)
        randomize(model)
        _randomize_buffers(model)
    model.save_pretrained(folder)
    image_class, processor_class = about["classes"]
    named = {"processor_class": processor_class}
    images = about["pixels"] | (pixels or {}) | {"image_processor_type": image_class}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | named))
    (folder / "processor_config.json").write_text(json.dumps(about.get("processor", {}) | named))
    return folder


def byte_tokenizer(about):
    """Bytes, and runs of newlines, which merge across the ends of an image's text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", *alphabet, "ĊĊ", "ĊĊĊ"])}
    inner = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    inner.add_special_tokens(["<pad>", "<turn>", "<end>", *about["tokens"].values(), *tiles])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=about["tokens"],
        chat_template=_TEMPLATE.replace("WRITTEN", about["written"]),
    )


def _randomize_buffers(model):
    """Gemma 4's tower stores bounds and scales, which a loader of parameters alone would miss."""
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5)


def picture(width, height, seed=0):
    """Coloured shapes, with no symmetry."""
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(rng.choices(range(256), k=3)))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 4:
        left, right = sorted(rng.choices(range(width + 1), k=2))
        top, bottom = sorted(rng.choices(range(height + 1), k=2))
        shape((left, top, right, bottom), fill=tuple(rng.choices(range(256), k=3)))
    return image


def saved(image, format="PNG", **options):
    """The bytes of its file."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def user(*parts):
    """A message of texts and pictures, in transformers' form."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


class Reference:
    """transformers' processor and model for a folder, in float32. Real checkpoints work too."""

    def __init__(self, folder, **pixels):
        logging.disable_progress_bar()
        self.processor = _processor(Path(folder), pixels)
        # Gemma 3's processor takes these only with each call.
        self._crops = {name: value for name, value in pixels.items() if "pan_and_scan" in name}
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, **PLAIN
        ).eval()

    def inputs(self, messages):
        """What the model is given for a chat: `input_ids` of shape [1, tokens], pixels and more."""
        tokenizer = self.processor.tokenizer
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        lists = [each["content"] for each in messages if not isinstance(each["content"], str)]
        images = [part["image"] for parts in lists for part in parts if part["type"] == "image"]
        options = {"add_special_tokens": False, "return_tensors": "pt"} | self._crops
        return self.processor(text=[text], images=[images] if images else None, **options)

    @torch.inference_mode()
    def greedy(self, inputs, count):
        """The next `count` tokens by argmax, past any that would end the text."""
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        output = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    @torch.inference_mode()
    def embeddings(self, inputs):
        """What the text side is given for the image tokens, with any deepstack levels beside."""
        given, body = {}, self.model.model
        text = body.text_model if hasattr(body, "text_model") else body.language_model
        with text.register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
            self.model(**inputs)
        rows = given["inputs_embeds"][inputs["input_ids"] == self.model.config.image_token_id]
        return torch.cat([rows, *(given.get("deepstack_visual_embeds") or ())], dim=1)


def _processor(folder, changes):
    """With no part for video or sound, which would need torchvision."""
    pixels = json.loads((folder / "preprocessor_config.json").read_text()) | changes
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    name = pixels.pop("image_processor_type")
    images = _unified() if "Unified" in name else _pillow_class(name)
    parts = dict.fromkeys(kind.get_attributes())
    parts |= {
        "image_processor": images(**pixels),
        "tokenizer": AutoTokenizer.from_pretrained(folder),
    }
    with (
        mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return kind(**parts, **settings)


def _pillow_class(name):
    folder = name.removesuffix("ImageProcessor").lower().replace("2vl", "2_vl")
    module = import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")
    return getattr(module, f"{name}Pil")


def _unified():
    """Gemma 4's Pillow processor, then the function by which the unified model merges patches.

    That function is read from its module, which cannot be imported without torchvision.
    """
    path = Path(transformers.__file__).parent / "models/gemma4_unified"
    tree = ast.parse((path / "image_processing_gemma4_unified.py").read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", "") == "patches_merge"]
    scope = {"torch": torch, "math": math}
    exec(compile(tree, str(path), "exec"), scope)

    class Merging(transformers.Gemma4ImageProcessorPil):
        def _preprocess(self, images, **options):
            out = super()._preprocess(images, **options | {"return_tensors": "pt"})
            area, count = self.pooling_kernel_size**2, self.max_soft_tokens
            pixels = torch.zeros(len(images), count, area * out["pixel_values"].shape[-1])
            places = torch.full((len(images), count, 2), -1)
            for row, length in enumerate(map(int, out["num_soft_tokens_per_image"])):
                real = (out[key][row, : length * area] for key in self.model_input_names[:2])
                pixels[row, :length], places[row, :length] = scope["patches_merge"](*real, length)
            out.update(pixel_values=pixels, image_position_ids=places)
            return out

    return Merging


def image_file(image):
    data = image if isinstance(image, bytes) else saved(image)
    return ImageFile(digest=image_digest(data), data=data)


def embeddings_in(runner, images):
    """What a runner's encoder cache makes of some pictures, in one step: [embeddings, width]."""
    files = tuple(map(image_file, images))
    pieces = tuple(
        ImagePiece(digest=file.digest, index=index)
        for file in files
        for index in range(len(runner.images.prepare(file).expansion.lengths))
    )
    cache = runner.image_inputs.cache
    cache.apply(EncoderChanges(added=files, encoded=pieces))
    return torch.cat([cache.piece(each.digest, each.index) for each in pieces])
