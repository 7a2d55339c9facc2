"""Qwen's vision models, less their towers, from public copies of config.json.

That of the 235B is as transformers 5 prints it. The tensors are from public listings of the files.
"""

_TEXT = {"hidden_act": "silu", "rms_norm_eps": 1e-06, "vocab_size": 151936}
_QWEN3 = {
    **_TEXT,
    "attention_bias": False,
    "dtype": "bfloat16",
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "max_position_embeddings": 262144,
}
_MROPE = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
CONFIGS = {
    "Qwen/Qwen2.5-VL-3B-Instruct": {
        **_TEXT,
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "max_position_embeddings": 128000,
        "max_window_layers": 70,
        "num_attention_heads": 16,
        "num_hidden_layers": 36,
        "num_key_value_heads": 2,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "rope_theta": 1000000.0,
        "sliding_window": 32768,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "use_sliding_window": False,
    },
    "Qwen/Qwen3-VL-8B-Instruct": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "tie_word_embeddings": False,
        "text_config": {
            **_QWEN3,
            "model_type": "qwen3_vl_text",
            "num_attention_heads": 32,
            "num_hidden_layers": 36,
            "num_key_value_heads": 8,
            "rope_scaling": _MROPE,
            "rope_theta": 5000000,
        },
    },
    "Qwen/Qwen3-VL-235B-A22B-Instruct": {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": {
            **_QWEN3,
            "model_type": "qwen3_vl_moe_text",
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "moe_intermediate_size": 1536,
            "norm_topk_prob": True,
            "num_attention_heads": 64,
            "num_experts_per_tok": 8,
            "num_hidden_layers": 94,
            "num_key_value_heads": 4,
            "num_local_experts": 128,
            "rope_parameters": {**_MROPE, "rope_theta": 5000000},
            "sliding_window": None,
            "tie_word_embeddings": True,
        },
    },
}


def _tensors(layers, queries, keys, mlp):
    layer = {
        "input_layernorm.weight": (4096,),
        "post_attention_layernorm.weight": (4096,),
        "self_attn.q_proj.weight": (queries, 4096),
        "self_attn.o_proj.weight": (4096, queries),
        **{f"self_attn.{part}_proj.weight": (keys, 4096) for part in "kv"},
        **{f"self_attn.{part}_norm.weight": (128,) for part in "qk"},
        **{f"mlp.{name}": shape for name, shape in mlp.items()},
    }
    return {
        "lm_head.weight": (151936, 4096),
        "model.language_model.embed_tokens.weight": (151936, 4096),
        "model.language_model.norm.weight": (4096,),
        **{
            f"model.language_model.layers.{index}.{name}": shape
            for index in range(layers)
            for name, shape in layer.items()
        },
    }


_MLP = {
    "gate_proj.weight": (12288, 4096),
    "up_proj.weight": (12288, 4096),
    "down_proj.weight": (4096, 12288),
}
_EXPERTS = {
    "gate.weight": (128, 4096),
    "experts.gate_up_proj": (128, 4096, 3072),
    "experts.down_proj": (128, 1536, 4096),
}
TENSORS = {
    "Qwen/Qwen3-VL-8B-Instruct": _tensors(36, 4096, 1024, _MLP),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": _tensors(94, 8192, 512, _EXPERTS),
}
