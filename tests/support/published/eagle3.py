"""EAGLE-3 heads' config.json, as other projects' tests quote the keys that matter."""

_SHARED = {
    "speculators_model_type": "eagle3",
    "draft_vocab_size": 32000,
    "norm_before_residual": True,
    "target_hidden_size": None,
}
_LAYER = {
    "model_type": "llama",
    "attention_bias": False,
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
}
CONFIGS = {
    "RedHatAI/Qwen3-8B-speculator.eagle3": {
        **_SHARED,
        "architectures": ["Eagle3Speculator"],
        "transformer_layer_config": {
            **_LAYER,
            "head_dim": 128,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "max_position_embeddings": 40960,
            "num_key_value_heads": 8,
            "rope_theta": 1000000,
            "vocab_size": 151936,
        },
    },
    "RedHatAI/gemma-4-31B-it-speculator.eagle3": {
        **_SHARED,
        "architectures": ["Eagle3DraftModel"],
        "dtype": "bfloat16",
        "eagle_aux_hidden_state_layer_ids": [2, 30, 57],
        "norm_before_fc": False,
        "transformer_layer_config": {
            **_LAYER,
            "head_dim": 256,
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "max_position_embeddings": 262144,
            "num_key_value_heads": 16,
            "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
            "vocab_size": 262144,
        },
    },
}
