"""Small random models of every kind, and the files that features need beside them."""

import json
import shutil
from functools import cache
from typing import NamedTuple

from tests.support import gguf_files
from tests.support.adapters import train_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.vision_checkpoints import KINDS, byte_tokenizer, write_vision_checkpoint

VOCAB_SIZE = 320


class Model(NamedTuple):
    kind: str
    family: str
    has: frozenset
    config: dict

    @property
    def write(self):
        return write_vision_checkpoint if "images" in self.has else write_checkpoint

    def save_tokenizer(self, folder):
        tokenizer = byte_tokenizer(KINDS.get(self.family, KINDS["smolvlm"]))
        # transformers adds it for a Qwen, which a draft model of another family would then lack.
        tokenizer.add_tokens("<|endoftext|>", special_tokens=True)
        tokenizer.save_pretrained(folder)


def _model(kind, family, has="", **config):
    return Model(kind, family, frozenset(has.split()), config)


# Quantised groups need rows of a multiple of 32 weights.
_SIZES = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512, "intermediate_size": 160}
_SIZES |= {"tie_word_embeddings": False}
_EXPERTS = {"moe_intermediate_size": 96}
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_LATENT = _EXPERTS | {"q_lora_rank": 32, "kv_lora_rank": 32}
_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 16}
_PER_LAYER = {"hidden_size_per_layer_input": 32}
_GEMMA_EXPERTS = _EXPERTS | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
_WINDOWED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "llama": _model("full attention", "llama", "gguf"),
    "mixtral": _model("full attention", "mixtral", "gguf experts"),
    "glm4_moe": _model("full attention", "glm4_moe", "mtp experts", **_EXPERTS),
    "smolvlm": _model("full attention", "smolvlm", "images"),
    "qwen2_5_vl": _model("full attention", "qwen2_5_vl", "images"),
    "qwen3_vl_moe": _model("full attention", "qwen3_vl_moe", "images experts", **_EXPERTS),
    "gpt_oss": _model("sliding windows", "gpt_oss", "experts"),
    "gemma3": _model("sliding windows", "gemma3", "images"),
    "gemma4": _model("sliding windows", "gemma4", "gguf images experts", **_EXPERTS),
    "deepseek_v3": _model("latent attention", "deepseek_v3", "mtp experts", **_LATENT),
    "kimi_k25": _model("latent attention", "kimi_k25", "experts", **_LATENT),
    "qwen3_5": _model("recurrent state", "qwen3_5", "gguf images mtp", **_DELTA_NET),
    "qwen3_5_moe": _model(
        "recurrent state", "qwen3_5_moe", "gguf images mtp experts", **_DELTA_NET, **_SHARED_EXPERT
    ),
    "gemma4_e2b": _model("shared KV", "gemma4_e2b", "gguf images", **_PER_LAYER),
    "gemma4_e2b_moe": _model(
        "shared KV", "gemma4_e2b", "gguf images experts", **_PER_LAYER, **_GEMMA_EXPERTS
    ),
    "exaone4": _model("transformers backend", "exaone4", num_hidden_layers=4, **_WINDOWED),
    "gemma3_gelu": _model("transformers backend", "gemma3", hidden_activation="gelu"),
    "olmoe": _model(
        "transformers backend", "olmoe", "experts", num_experts=4, num_experts_per_tok=2
    ),
}
_ADAPTED = r"(?!.*(vis|audio)).*(\.(q|q_b|k|v|o|out)_proj|\.in_proj_qkv|lm_head)"
_NOT_PACKED = r"re:.*(lm_head|\.gate\b|router|expert_gate|vis|audio|project|connector)"


class Files:
    """Each is written once, when it is first asked for. `name` is one of `MODELS`."""

    def __init__(self, root):
        self._root = root
        for method in ("floats", "draft", "packed", "gguf", "adapter", "eagle3"):
            setattr(self, method, cache(getattr(self, method)))

    def floats(self, name):
        model, folder = MODELS[name], self._root / name
        if "mtp" in model.has:
            write_with_mtp(folder, model.family, model.write, **_SIZES | model.config)
        else:
            model.write(folder, model.family, **_SIZES | model.config)
        model.save_tokenizer(folder)
        return folder

    def draft(self, name, target):
        """With other weights than `floats`, and the tokenizer of `target`."""
        model, folder = MODELS[name], self._root / f"{name}-for-{target}"
        model.write(folder, model.family, seed=2, **_SIZES | model.config)
        MODELS[target].save_tokenizer(folder)
        return folder

    def packed(self, name, preset):
        """By compressed-tensors."""
        from tests.support.quantizers import compressed_tensors, scheme  # it takes seconds

        chosen = scheme(preset, **{"group_size": 32} if preset == "W4A16" else {})
        folder = self._root / f"{name}-{preset}"
        return compressed_tensors(self.floats(name), folder, chosen, ignore=[_NOT_PACKED]).quantised

    def gguf(self, name):
        """By llama.cpp, whose converter does not know our tokenizer and so is shown none."""
        folder = self._root / f"{name}-gguf"
        shutil.copytree(self.floats(name), folder, ignore=shutil.ignore_patterns("tokenizer*"))
        vocabulary = {"model": {"vocab": [""] * VOCAB_SIZE}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
        gguf_files.llama_cpp_convert({folder: {"no_mtp": "mtp" in MODELS[name].has}})
        return gguf_files.llama_quantize(f"{folder}.gguf", folder / "model.gguf", "Q5_1")

    def adapter(self, name):
        texts, folder = [list(range(20, 32))], self._root / f"{name}-adapter"
        return train_adapter(self.floats(name), folder, texts=texts, target_modules=_ADAPTED)

    def eagle3(self):
        return write_eagle3(self._root / "eagle3", layers={"vocab_size": VOCAB_SIZE})
