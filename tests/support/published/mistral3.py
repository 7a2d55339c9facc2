"""Mistral Small 3.1 and Ministral 3, as other projects quote their configs, less the towers."""

_OUTER = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
_TEXT = {
    "head_dim": 128,
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05,
    "sliding_window": None,
    "vocab_size": 131072,
}
CONFIGS = {
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": {
        **_OUTER,
        "torch_dtype": "bfloat16",
        "text_config": {
            **_TEXT,
            "model_type": "mistral",
            "hidden_size": 5120,
            "intermediate_size": 32768,
            "max_position_embeddings": 131072,
            "num_hidden_layers": 40,
            "rope_theta": 1e9,
        },
    },
    "mistralai/Ministral-3-3B": {
        **_OUTER,
        "text_config": {
            **_TEXT,
            "model_type": "ministral3",
            "dtype": "bfloat16",
            "hidden_size": 3072,
            "intermediate_size": 9216,
            "max_position_embeddings": 262144,
            "num_hidden_layers": 26,
            "rope_parameters": {
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "factor": 16.0,
                "llama_4_scaling_beta": 0.1,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 16384,
                "rope_theta": 1000000.0,
                "rope_type": "yarn",
                "type": "yarn",
            },
            "tie_word_embeddings": True,
        },
    },
}
