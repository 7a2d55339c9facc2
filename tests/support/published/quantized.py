"""The `quantization_config` of published checkpoints, as other projects quote them.

Long lists of names are cut to one of each kind.
"""

from tests.support.published import deepseek, gpt_oss


def _compressed(format, weights, inputs=None, *, ignore):
    nulls = dict.fromkeys(["actorder", "block_structure", "group_size", "scale_dtype", "zp_dtype"])
    common = nulls | {"dynamic": False, "observer_kwargs": {}, "symmetric": True}
    group = {
        "format": format,
        "targets": ["Linear"],
        "weights": common | {"observer": "minmax"} | weights,
        "input_activations": inputs and common | {"dynamic": True, "strategy": "token"} | inputs,
        "output_activations": None,
    }
    return {
        "config_groups": {"group_0": group},
        "format": format,
        "global_compression_ratio": None,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
    }


_FP8, _INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}
_FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
_MODELOPT = {"producer": {"name": "modelopt", "version": "0.37.0"}, "quant_method": "modelopt"}
_LAYER = "model.language_model.layers.0"

GPT_OSS = gpt_oss.QUANTIZATION
DEEPSEEK_V3 = deepseek.QUANTIZATION  # and Kimi K2's, and Qwen3's
DEEPSEEK_V3_1 = DEEPSEEK_V3 | {"scale_fmt": "ue8m0"}
MINIMAX_M2 = DEEPSEEK_V3 | {
    "fmt": "float8_e4m3fn",
    "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
}
QWEN3_6_FP8 = DEEPSEEK_V3 | {
    "modules_to_not_convert": [
        *("lm_head", "model.embed_tokens", f"{_LAYER}.mlp.gate"),
        *("model.visual.blocks.0.attn.qkv", "visual.blocks.0.attn.qkv"),
    ]
}
# Each matrix has weight_scale_inv and activation_scale, as bfloat16 of no dimensions.
MINISTRAL_3 = {
    "activation_scheme": "static",
    "dequantize": False,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    "quant_method": "fp8",
    "weight_block_size": None,
}
# It stands in `text_config`.
KIMI_K2_6 = _compressed(
    "pack-quantized",
    {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
    ignore=[
        *("lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"),
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
)
QWEN3_AWQ = {
    "bits": 4,
    "group_size": 128,
    "modules_to_not_convert": ["visual"],
    "quant_method": "awq",
    "version": "gemm",
    "zero_point": True,
}
QWEN3_5_GPTQ = {
    "bits": 4,
    "damp_percent": 0.01,
    "desc_act": False,
    "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}}
    | {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")},
    "group_size": 128,
    "modules_to_not_convert": [],
    "quant_method": "gptq",
    "static_groups": False,
    "sym": True,
    "true_sequential": True,
}
REDHAT_GEMMA_4_FP8 = _compressed(
    "float-quantized",
    _FP8 | {"strategy": "channel"},
    _FP8,
    ignore=[f"{_LAYER}.router.proj", "lm_head"],
)
REDHAT_QWEN3_5_W8A8 = _compressed(
    "int-quantized",
    _INT8 | {"strategy": "channel"},
    _INT8,
    ignore=[f"{_LAYER}.linear_attn.in_proj_qkv", "lm_head", "re:^mtp.*"],
)
NVIDIA_GEMMA_4_NVFP4 = _MODELOPT | {
    "config_groups": {
        "group_0": {"input_activations": _FP4, "weights": _FP4, "targets": ["Linear"]}
    },
    "ignore": ["lm_head", "model.embed_vision*", f"{_LAYER}.self_attn*", "model.vision_tower*"],
    "kv_cache_scheme": _FP8 | {"dynamic": False},
    "quant_algo": "NVFP4",
}
NVIDIA_QWEN3_6_NVFP4 = _MODELOPT | {
    "ignore": ["mtp.layers.0*", "mtp*"],
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        f"{_LAYER}.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},
        f"{_LAYER}.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}
