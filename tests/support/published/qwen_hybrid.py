"""Qwen3.5 and Qwen3-Next as they were published, from copies in public repositories.

The configs of Qwen3.5-0.8B and Qwen3-Next were read whole, and the text side of Qwen3.5-35B-A3B's.
That of Qwen3.6-27B is a fine-tune's. Settings of vision are left out. `TENSORS` come from listings
of the files' headers; the one for 0.8B is of the base model. No weight index could be read whole.
"""

_SHARED = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
}
_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _qwen3_5(kind, tied, **sizes):
    period = ["linear_attention"] * 3 + ["full_attention"]
    text = _SHARED | {
        "model_type": f"{kind}_text",
        "attention_bias": False,
        "attn_output_gate": True,
        "dtype": "bfloat16",
        "eos_token_id": 248044,
        "layer_types": period * (sizes["num_hidden_layers"] // 4),
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 10000000,
            "rope_type": "default",
        },
        "tie_word_embeddings": tied,
        "vocab_size": 248320,
    }
    return {"model_type": kind, "tie_word_embeddings": tied, "text_config": text | sizes}


CONFIGS = {
    "Qwen/Qwen3.5-0.8B": _qwen3_5(
        "qwen3_5",
        tied=True,
        hidden_size=1024,
        intermediate_size=3584,
        linear_num_value_heads=16,
        mlp_only_layers=[],
        num_attention_heads=8,
        num_hidden_layers=24,
        num_key_value_heads=2,
    ),
    "Qwen/Qwen3.6-27B": _qwen3_5(
        "qwen3_5",
        tied=False,
        hidden_size=5120,
        intermediate_size=17408,
        linear_num_value_heads=48,
        num_attention_heads=24,
        num_hidden_layers=64,
        num_key_value_heads=4,
        output_gate_type="swish",
    ),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5(
        "qwen3_5_moe",
        tied=False,
        hidden_size=2048,
        linear_num_value_heads=32,
        mlp_only_layers=[],
        num_attention_heads=16,
        num_experts=256,
        num_experts_per_tok=8,
        num_hidden_layers=40,
        num_key_value_heads=2,
        **_EXPERTS,
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": {
        **_SHARED,
        **_EXPERTS,
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "decoder_sparse_step": 1,
        "eos_token_id": 151645,
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "linear_num_value_heads": 32,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "num_attention_heads": 16,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "use_sliding_window": False,
        "vocab_size": 151936,
    },
}

_BOTH_MOES = {
    "input_layernorm.weight": (2048,),
    "linear_attn.A_log": (32,),
    "linear_attn.conv1d.weight": (8192, 1, 4),
    "linear_attn.dt_bias": (32,),
    "linear_attn.norm.weight": (128,),
    "linear_attn.out_proj.weight": (2048, 4096),
    "mlp.shared_expert.down_proj.weight": (2048, 512),
    "mlp.shared_expert.gate_proj.weight": (512, 2048),
    "mlp.shared_expert.up_proj.weight": (512, 2048),
    "mlp.shared_expert_gate.weight": (1, 2048),
    "post_attention_layernorm.weight": (2048,),
    "self_attn.k_norm.weight": (256,),
    "self_attn.k_proj.weight": (512, 2048),
    "self_attn.o_proj.weight": (2048, 4096),
    "self_attn.q_norm.weight": (256,),
    "self_attn.q_proj.weight": (8192, 2048),
    "self_attn.v_proj.weight": (512, 2048),
}
# Every tensor of a layer of either kind. Qwen3.5 keeps its layers under `model.language_model`.
TENSORS = {
    "Qwen/Qwen3.5-0.8B": {
        "input_layernorm.weight": (1024,),
        "linear_attn.A_log": (16,),
        "linear_attn.conv1d.weight": (6144, 1, 4),
        "linear_attn.dt_bias": (16,),
        "linear_attn.in_proj_a.weight": (16, 1024),
        "linear_attn.in_proj_b.weight": (16, 1024),
        "linear_attn.in_proj_qkv.weight": (6144, 1024),
        "linear_attn.in_proj_z.weight": (2048, 1024),
        "linear_attn.norm.weight": (128,),
        "linear_attn.out_proj.weight": (1024, 2048),
        "mlp.down_proj.weight": (1024, 3584),
        "mlp.gate_proj.weight": (3584, 1024),
        "mlp.up_proj.weight": (3584, 1024),
        "post_attention_layernorm.weight": (1024,),
        "self_attn.k_norm.weight": (256,),
        "self_attn.k_proj.weight": (512, 1024),
        "self_attn.o_proj.weight": (1024, 2048),
        "self_attn.q_norm.weight": (256,),
        "self_attn.q_proj.weight": (4096, 1024),
        "self_attn.v_proj.weight": (512, 1024),
    },
    "Qwen/Qwen3.5-35B-A3B": {
        **_BOTH_MOES,
        "linear_attn.in_proj_a.weight": (32, 2048),
        "linear_attn.in_proj_b.weight": (32, 2048),
        "linear_attn.in_proj_qkv.weight": (8192, 2048),
        "linear_attn.in_proj_z.weight": (4096, 2048),
        "mlp.experts.down_proj": (256, 2048, 512),
        "mlp.experts.gate_up_proj": (256, 1024, 2048),
        "mlp.gate.weight": (256, 2048),
    },
    "Qwen/Qwen3-Next-80B-A3B-Instruct": {
        **_BOTH_MOES,
        "linear_attn.in_proj_ba.weight": (64, 2048),
        "linear_attn.in_proj_qkvz.weight": (12288, 2048),
        **{f"mlp.experts.{each}.down_proj.weight": (2048, 512) for each in range(512)},
        **{f"mlp.experts.{each}.gate_proj.weight": (512, 2048) for each in range(512)},
        **{f"mlp.experts.{each}.up_proj.weight": (512, 2048) for each in range(512)},
        "mlp.gate.weight": (512, 2048),
    },
}
