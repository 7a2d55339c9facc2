"""Gemma as Google published it, from copies of its files in public repositories.

The configs of Gemma 4 12B, 26B-A4B and 31B were read whole. Those of Gemma 4 E2B and Gemma 3 were
read from tests that quote them. Settings of vision and audio are left out. No weight index could be
read: `TENSORS` come from a listing of E2B's file, and from a test that quotes 26B-A4B's experts.
"""


def _layer_types(period, layers):
    return (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)


def _gemma4(kind="gemma4", *, period=6, **sizes):
    text = {
        "model_type": f"{kind}_text",
        "attention_bias": False,
        "attention_k_eq_v": True,
        "enable_moe_block": False,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "layer_types": _layer_types(period, sizes["num_hidden_layers"]),
        "max_position_embeddings": 262144,
        "moe_intermediate_size": None,
        "num_experts": None,
        "num_kv_shared_layers": 0,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
                "rope_type": "proportional",
            },
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
        "sliding_window": 1024,
        "tie_word_embeddings": True,
        "top_k_experts": None,
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": False,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    }
    name = "Gemma4Unified" if kind == "gemma4_unified" else "Gemma4"
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "text_config": text | sizes,
    }


CONFIGS = {
    "google/gemma-3-27b-it": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "text_config": {
            "model_type": "gemma3_text",
            "head_dim": 128,
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_attention_heads": 32,
            "num_hidden_layers": 62,
            "num_key_value_heads": 16,
            "query_pre_attn_scalar": 168,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    },
    "google/gemma-4-E2B-it": _gemma4(
        period=5,
        attention_k_eq_v=False,
        hidden_size=1536,
        hidden_size_per_layer_input=256,
        intermediate_size=6144,
        max_position_embeddings=131072,
        num_attention_heads=8,
        num_global_key_value_heads=None,
        num_hidden_layers=35,
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        sliding_window=512,
        use_bidirectional_attention=None,
        use_double_wide_mlp=True,
    ),
    "google/gemma-4-12B-it": _gemma4(
        "gemma4_unified",
        hidden_size=3840,
        intermediate_size=15360,
        num_attention_heads=16,
        num_global_key_value_heads=1,
        num_hidden_layers=48,
        num_key_value_heads=8,
    ),
    "google/gemma-4-26B-A4B": _gemma4(
        enable_moe_block=True,
        hidden_size=2816,
        intermediate_size=2112,
        moe_intermediate_size=704,
        num_attention_heads=16,
        num_experts=128,
        num_global_key_value_heads=2,
        num_hidden_layers=30,
        num_key_value_heads=8,
        top_k_experts=8,
    ),
    "google/gemma-4-31B-it": _gemma4(
        hidden_size=5376,
        intermediate_size=21504,
        num_attention_heads=32,
        num_global_key_value_heads=4,
        num_hidden_layers=60,
        num_key_value_heads=16,
    ),
}

# Each name follows `model.language_model.`.
TENSORS = {
    "google/gemma-4-E2B-it": {
        "embed_tokens_per_layer.weight": (262144, 8960),
        "layers.0.input_layernorm.weight": (1536,),
        "layers.0.layer_scalar": (1,),
        "layers.0.mlp.down_proj.weight": (1536, 6144),
        "layers.0.mlp.gate_proj.weight": (6144, 1536),
        "layers.0.mlp.up_proj.weight": (6144, 1536),
        "layers.0.per_layer_input_gate.weight": (256, 1536),
        "layers.0.per_layer_projection.weight": (1536, 256),
        "layers.0.post_attention_layernorm.weight": (1536,),
        "layers.0.post_feedforward_layernorm.weight": (1536,),
        "layers.0.post_per_layer_input_norm.weight": (1536,),
        "layers.0.pre_feedforward_layernorm.weight": (1536,),
        "layers.0.self_attn.k_norm.weight": (256,),
        "layers.0.self_attn.k_proj.weight": (256, 1536),
        "layers.0.self_attn.o_proj.weight": (1536, 2048),
        "layers.0.self_attn.q_norm.weight": (256,),
        "layers.0.self_attn.q_proj.weight": (2048, 1536),
        "layers.0.self_attn.v_proj.weight": (256, 1536),
        "layers.15.mlp.gate_proj.weight": (12288, 1536),
    },
    "google/gemma-4-26B-A4B": {
        "layers.29.experts.down_proj": (128, 2816, 704),
        "layers.29.experts.gate_up_proj": (128, 1408, 2816),
        "layers.29.router.per_expert_scale": (128,),
        "layers.29.router.proj.weight": (128, 2816),
        "layers.29.router.scale": (2816,),
    },
}
