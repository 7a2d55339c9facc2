"""Small random checkpoints written by transformers, and transformers' answers for them."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.utils import logging

# The sizes are awkward on purpose: few of them divide by two or three ranks.
SIZES = {
    "vocab_size": 131,
    "hidden_size": 96,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_EXPERTS_APART = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 41}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 2.0,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.2],
    "long_factor": [1.2, 2.0, 3.5, 6.0, 9.0, 20.0],
}
_GROWING_QUERIES = {"llama_4_scaling_beta": 0.4, "original_max_position_embeddings": 8}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"head_dim": 16, "sliding_window": 11, "query_pre_attn_scalar": 9}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "final_logit_softcapping": 4.0,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
_HYBRID_MOE = _HYBRID | _EXPERTS_APART | {"shared_expert_intermediate_size": 29}
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 41,
    "n_group": 4,
    "topk_group": 2,
}
_MSCALED = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
_MSCALED |= {"mscale": 0.8, "mscale_all_dim": 1.2}
# Each family with what sets it apart switched on.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 11},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "granite": _GRANITE,
    "mixtral": _EXPERTS,
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 41,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "granitemoe": _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "qwen2_moe": _EXPERTS_APART
    | {"shared_expert_intermediate_size": 29, "use_sliding_window": True, "sliding_window": 11},
    # The limit is so low that many activations reach it.
    "gpt_oss": _EXPERTS | {"head_dim": 16, "sliding_window": 11, "swiglu_limit": 1.0},
    "glm4_moe": {
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 23,
        "routed_scaling_factor": 2.5,
        "head_dim": 32,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "minimax_m2": _EXPERTS | {"head_dim": 32, "rotary_dim": 16},
    "hy_v3": _EXPERTS_APART | {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    # As Gemma 4 E2B. Halving its layers would part the last three from the KV that they read.
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 13,
        "vocab_size_per_layer_input": 131,
    },
    # As Gemma 4 26B-A4B.
    "gemma4": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "pad_token_id": 0,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 41,
    },
    "deepseek_v3": _LATENT
    | {"first_k_dense_replace": 1, "rope_parameters": _MSCALED, "attention_bias": True},
    "kimi_k25": _LATENT | {"first_k_dense_replace": 2, "tie_word_embeddings": False},
    "glm4_moe_lite": _LATENT
    | {"rope_interleave": False, "q_lora_rank": None}
    | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    "phi3": {
        "sliding_window": 11,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 128,
    },
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0} | _GROWING_QUERIES,
    },
    "qwen2_5_vl": {"rope_parameters": _MROPE},
    "qwen3_vl": {"rope_parameters": _MROPE, "head_dim": 16, "tie_word_embeddings": True},
    "qwen3_vl_moe": {"rope_parameters": _MROPE, "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 41},
    "qwen3_5": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe": _HYBRID_MOE | {"linear_conv_kernel_dim": 3},
    # Two ranks share its one key head, and the second stage of a pipeline keeps no KV.
    "qwen3_next": _HYBRID_MOE | {"mlp_only_layers": [2], "linear_num_key_heads": 1},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VIT = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}
# The settings of these families go to their text side, beside a vision tower that is never run.
TOWERS = {
    "gemma3": _VIT | {"image_size": 32},
    "gemma4": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    "kimi_k25": _VIT,
    "mistral3": _VIT | {"model_type": "pixtral"},
    "qwen2_5_vl": _QWEN_VIT,
    "qwen3_5": _QWEN_VIT,
    "qwen3_5_moe": _QWEN_VIT,
    "qwen3_vl": _QWEN_VIT | {"deepstack_visual_indexes": []},
    "qwen3_vl_moe": _QWEN_VIT | {"deepstack_visual_indexes": []},
    "smolvlm": _VIT,
}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "*.jinja")


def write_checkpoint(folder, family="llama", *, seed=0, tokenizer=None, shard_size=None, **config):
    """Save a random model of any `model_type`, with the tokenizer files of a folder if given.

    With a tokenizer, pass a `vocab_size` that covers it.
    """
    logging.disable_progress_bar()
    settings = SIZES | FAMILIES.get(family, {}) | config
    if family in TOWERS:
        tied = {key: settings[key] for key in settings.keys() & {"tie_word_embeddings"}}
        settings = {"text_config": settings, "vision_config": TOWERS[family]} | tied
    described = AutoConfig.for_model(family, **deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = _auto_class(family).from_config(described, **PLAIN)
        randomize(model)
    model.save_pretrained(folder, **({"max_shard_size": shard_size} if shard_size else {}))
    for pattern in TOKENIZER_FILES if tokenizer else ():
        for file in Path(tokenizer).glob(pattern):
            shutil.copyfile(file, Path(folder) / file.name)
    return Path(folder)


@torch.no_grad()
def randomize(model):
    """transformers starts norms at 1, biases at 0 and attention nearly flat, which hides bugs."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
        elif name.endswith("A_log"):  # or a delta net would forget all but its last token
            parameter.normal_(mean=-3, std=1.5)
        elif parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5 * 1.5)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)


def reference_model(folder):
    """transformers' own model, in float32 with its plainest attention."""
    logging.disable_progress_bar()
    family = PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
    return _auto_class(family).from_pretrained(folder, dtype=torch.float32, **PLAIN).eval()


def _auto_class(family):
    return AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM


@torch.inference_mode()
def greedy(reference, prompt, count):
    """The next `count` tokens by argmax, with no generation config in the way."""
    tokens, cache, inputs = [], None, list(prompt)
    for _ in range(count):
        output = reference(torch.tensor([inputs]), past_key_values=cache, use_cache=True)
        cache, inputs = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += inputs
    return tokens


def edit_config(folder, *, drop=(), name="config.json", **changes):
    path = Path(folder) / name
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


def edit_text_config(folder, *, drop=(), **changes):
    """`edit_config` for a model's text side, whether or not it has another."""
    text = json.loads((Path(folder) / "config.json").read_text()).get("text_config")
    if text is not None:
        changes = {"text_config": {k: v for k, v in text.items() if k not in drop} | changes}
    edit_config(folder, drop=drop, **changes)


def edit_weights(folder, *, drop=(), add=None):
    path = Path(folder) / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(path).items() if name not in drop}
    save_file(kept | (add or {}), path, {"format": "pt"})
