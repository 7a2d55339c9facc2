"""Hy3, as another project's tests quote its config.json and its weight index."""

CONFIGS = {
    "tencent/Hy3": {
        "architectures": ["HYV3ForCausalLM"],
        "model_type": "hy_v3",
        "dtype": "bfloat16",
        "enable_attention_fp32_softmax": False,
        "enable_lm_head_fp32": True,
        "enable_moe_fp32_combine": False,
        "expert_hidden_dim": 1536,
        "first_k_dense_replace": 1,
        "head_dim": 128,
        "hidden_act": "silu",
        "hidden_size": 4096,
        "intermediate_size": 13312,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 1536,
        "moe_router_enable_expert_bias": True,
        "moe_router_use_sigmoid": True,
        "num_attention_heads": 64,
        "num_experts": 192,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 80,
        "num_key_value_heads": 8,
        "num_nextn_predict_layers": 1,
        "num_shared_experts": 1,
        "qk_norm": True,
        "rms_norm_eps": 1e-05,
        "rope_parameters": {"rope_theta": 11158840.0, "rope_type": "default"},
        "route_norm": True,
        "router_scaling_factor": 2.826,
        "tie_word_embeddings": False,
        "vocab_size": 120832,
    }
}
# Of a layer with experts.
LAYER = [
    "input_layernorm.weight",
    "post_attention_layernorm.weight",
    *(f"self_attn.{part}_proj.weight" for part in "qkvo"),
    *(f"self_attn.{part}_norm.weight" for part in "qk"),
    "mlp.router.gate.weight",
    "mlp.expert_bias",
    *(f"mlp.shared_mlp.{part}_proj.weight" for part in ("gate", "up", "down")),
    *(f"mlp.experts.{n}.{part}_proj.weight" for n in range(192) for part in ("gate", "up", "down")),
]
