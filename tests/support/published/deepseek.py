"""The families with latent attention, from public copies of their config.json.

DeepSeek and Kimi were published quantised; `QUANTIZATION` is the key that says so. Kimi K2.5's is
from NVIDIA's copy of the model, without the keys for generation and vision.
"""

_SHARED = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "attention_bias": False,
    "hidden_act": "silu",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-06,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "v_head_dim": 128,
}
_YARN = {
    "type": "yarn",
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
V3 = _SHARED | {
    "model_type": "deepseek_v3",
    "eos_token_id": 1,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 163840,
    "n_group": 8,
    "topk_group": 4,
    "n_routed_experts": 256,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "num_nextn_predict_layers": 1,
    "rope_scaling": _YARN | {"beta_fast": 32, "factor": 40},
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "vocab_size": 129280,
}
K2 = _SHARED | {
    "model_type": "kimi_k2",
    "eos_token_id": 163585,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 384,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "num_nextn_predict_layers": 0,
    "rope_scaling": _YARN | {"beta_fast": 1.0, "factor": 32.0},
    "rope_theta": 50000.0,
    "routed_scaling_factor": 2.827,
    "vocab_size": 163840,
}
K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "eos_token_id": 163585,
    "tie_word_embeddings": False,
    "text_config": K2
    | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-05}
    | {"rope_scaling": _YARN | {"beta_fast": 32.0, "factor": 64.0}},
}
MOONLIGHT = _SHARED | {
    "model_type": "deepseek_v3",
    "eos_token_id": 163586,
    "first_k_dense_replace": 1,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "max_position_embeddings": 8192,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 27,
    "num_nextn_predict_layers": 0,
    "q_lora_rank": None,
    "rms_norm_eps": 1e-05,
    "rope_theta": 50000.0,
    "routed_scaling_factor": 2.446,
    "vocab_size": 163840,
}
GLM_FLASH = {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "attention_bias": False,
    "dtype": "bfloat16",
    "eos_token_id": [154820, 154827, 154829],
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "kv_lora_rank": 512,
    "max_position_embeddings": 202752,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "partial_rotary_factor": 1.0,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-05,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "routed_scaling_factor": 1.8,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "v_head_dim": 256,
    "vocab_size": 154880,
}
# Each of its layers but the first, from a public listing of the tensors in its files.
GLM_FLASH_LAYER = {
    "input_layernorm.weight": (2048,),
    "post_attention_layernorm.weight": (2048,),
    "self_attn.kv_a_layernorm.weight": (512,),
    "self_attn.kv_a_proj_with_mqa.weight": (576, 2048),
    "self_attn.kv_b_proj.weight": (8960, 512),
    "self_attn.o_proj.weight": (2048, 5120),
    "self_attn.q_a_layernorm.weight": (768,),
    "self_attn.q_a_proj.weight": (768, 2048),
    "self_attn.q_b_proj.weight": (5120, 768),
    "mlp.gate.e_score_correction_bias": (64,),
    "mlp.gate.weight": (64, 2048),
} | {
    f"mlp.{expert}.{part}_proj.weight": (2048, 1536) if part == "down" else (1536, 2048)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(64)))
    for part in ("gate", "up", "down")
}
CONFIGS = {
    "deepseek-ai/DeepSeek-V3.1": V3,
    "moonshotai/Kimi-K2-Instruct": K2,
    "moonshotai/Kimi-K2.5": K25,
    "moonshotai/Moonlight-16B-A3B-Instruct": MOONLIGHT,
    "zai-org/GLM-4.7-Flash": GLM_FLASH,
}
QUANTIZATION = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
# Of the names in Kimi-K2-Base's index, sorted and each with a newline, as another project gives it.
K2_NAMES_SHA256 = "52ae0793dc4ab8484b98f197b36b658e4d65b6ddc0068791924fe35ba513a554"
