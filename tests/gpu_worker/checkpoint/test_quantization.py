"""What a config alone says of quantised weights, and what is refused with no weight at hand."""

import json

import pytest
import torch

from gpu_worker.kernels.quantized import Form
from gpu_worker.quantization.formats import format_of
from octavo_core.errors import StartupError
from tests.support.checkpoints import SIZES
from tests.support.opening import opened
from tests.support.published import quantized as published

LLAMA = SIZES | {"model_type": "llama", "dtype": "bfloat16"}
FP8, GPTQ, AWQ = published.DEEPSEEK_V3, published.QWEN3_5_GPTQ, published.QWEN3_AWQ
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
ROTATION = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input"}]}
MODULES = {
    "embedding": "model.embed_tokens",
    "attention": "model.layers.0.self_attn.q_proj",
    "mlp": "model.layers.0.mlp.gate_proj",
    "router": "model.layers.0.mlp.gate",
    "expert": "model.layers.0.mlp.experts.7.gate_proj",
    "head": "lm_head",
}


def opened_with(folder, said=None, files=None, **config):
    for name, content in {
        "config.json": LLAMA | config | {"quantization_config": said},
        **(files or {}),
    }.items():
        (folder / name).write_text(json.dumps(content))
    return opened(folder, load_format="dummy")


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return published.KIMI_K2_6 | {"config_groups": {"group_0": group}}


def forms(checkpoint):
    found = {kind: format_of(checkpoint).form(module) for kind, module in MODULES.items()}
    return {kind: form for kind, form in found.items() if form}


def each(kinds, **form):
    return dict.fromkeys(kinds.split(), Form(**form))


FP8_ROWS = {"element": "fp8", "rounds_inputs": True}
INT4 = {"element": "int4", "group": 128, "scale_dtype": torch.float16}
NVFP4 = {"element": "fp4", "group": 16, "scale_dtype": torch.float16, "row_scales": True}
BY_32 = {"group": 32, "scale_dtype": torch.bfloat16}
LAYERS = "attention mlp expert"
PUBLISHED = {
    "GPT_OSS": each("expert", element="fp4", **BY_32),
    "DEEPSEEK_V3_1": each(LAYERS, group=128, **FP8_ROWS),
    "MINIMAX_M2": each(LAYERS, group=128, **FP8_ROWS),
    "QWEN3_6_FP8": each(LAYERS, group=128, **FP8_ROWS),
    "MINISTRAL_3": each(LAYERS, **FP8_ROWS),
    "KIMI_K2_6": each("expert", element="int4", **BY_32),
    "QWEN3_AWQ": each(LAYERS, zeros=True, **INT4),
    "QWEN3_5_GPTQ": each("mlp expert", **INT4),
    "REDHAT_GEMMA_4_FP8": each(LAYERS, **FP8_ROWS),
    "REDHAT_QWEN3_5_W8A8": each(LAYERS, element="int8", rounds_inputs=True),
    "NVIDIA_GEMMA_4_NVFP4": each("mlp expert", rounds_inputs=True, **NVFP4),
    "NVIDIA_QWEN3_6_NVFP4": each("expert head", **NVFP4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_tells_the_form_of_each_layer(tmp_path, name):
    checkpoint = opened_with(tmp_path, getattr(published, name))
    assert forms(checkpoint) == PUBLISHED[name]
    assert format_of(checkpoint).forms >= set(PUBLISHED[name].values())


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (
            GPTQ
            | {"lm_head": True, "dynamic": {r"+:.*\.experts\.": {"bits": 8, "group_size": -1}}},
            each("attention mlp head", **INT4) | each("expert", element="int8"),
        ),
        (
            GPTQ | {"dynamic": None, "modules_in_block_to_quantize": [["self_attn.q_proj"]]},
            each("attention", **INT4),
        ),
        (
            ROUND
            | {
                "extra_config": {
                    "lm_head": {},
                    MODULES["router"]: {"bits": 16},
                    ".*attn.*": {"bits": 16},
                }
            },
            each("mlp expert head", **INT4),
        ),
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn"]},
            each("mlp expert", **FP8_ROWS),
        ),
    ],
)
def test_a_config_may_single_out_layers(tmp_path, said, expected):
    assert forms(opened_with(tmp_path, said)) == expected


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        *(
            ({"quant_method": name, "bits": 4}, f"quantised with {name}, says its config.json")
            for name in ("bitsandbytes", "hqq", "quark", "exl3", "torchao", "novel")
        ),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
        (GPTQ | {"bits": 3}, "GPTQ at 3 bits"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "GPTQ at 2 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "gptq and rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "gptq and adapter"),
        (GPTQ | {"group_size": 48}, "groups of 48"),
        (AWQ | {"version": "GEMV"}, "version is 'GEMV'"),
        (AWQ | {"bits": 8}, "8 bits in AWQ's packing"),
        (ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (ROUND | {"spinquant_config": {"r4": True}}, "spinquant_config"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        ({"quant_algo": "W4A16_AWQ", "pre_quant_scale": True}, "ModelOpt's W4A16_AWQ"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "W8A8_SQ_PER_CHANNEL"),
        (compressed(num_bits=2), "compressed-tensors at 2 bits"),
        (compressed(type="codebook"), "type is 'codebook'"),
        (compressed(type="float", num_bits=6), "floats of 6 bits"),
        (compressed(novel=1), "weights have novel"),
        (compressed() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (compressed() | {"format": "dense"}, "format is 'dense'"),
        (compressed() | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity (sparse-24-bitmask)"),
        (
            compressed()
            | {
                "transform_config": {
                    "config_groups": {"R4": ROTATION | {"apply": [{"location": "input"}]}}
                }
            },
            "an online hadamard transform",
        ),
        ("awq", "malformed (it must be an object"),
        ({"quant_method": "gptq"}, "malformed (GPTQ needs bits)"),
        (GPTQ | {"group_size": "128"}, "malformed (group_size"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "malformed (missing )"),
        (FP8 | {"weight_block_size": [128]}, "malformed (a block"),
        (FP8 | {"ignored_layers": [3]}, "malformed (ignored_layers"),
        (compressed() | {"config_groups": ["W4A16"]}, "malformed"),
        (compressed() | {"config_groups": {}}, "malformed (it has no config_groups)"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_method": "modelopt", "config_groups": {"group_0": {}}}, "needs quant_algo"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, said, cause):
    with pytest.raises(StartupError) as caught:
        opened_with(tmp_path, said)
    assert cause in str(caught.value)


def test_mlx_is_refused_though_it_keeps_the_config_of_its_source(tmp_path):
    with pytest.raises(StartupError, match="quantised with MLX"):
        opened_with(tmp_path, published.GPT_OSS, quantization={"group_size": 64, "bits": 4})


def test_a_model_for_transformers_code_is_refused(tmp_path):
    with pytest.raises(StartupError, match="takes only float weights, not AWQ"):
        opened_with(tmp_path, AWQ, model_type="olmo2")


def test_zeros_and_rotations_that_are_in_the_weights_are_no_obstacle(tmp_path):
    folded = {
        "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"},
        "transform_config": {"config_groups": {"R1": ROTATION}},
    }
    assert forms(opened_with(tmp_path, compressed() | folded)) == forms(
        opened_with(tmp_path, compressed())
    )


@pytest.mark.parametrize("key", ["text_config", "compression_config"])
def test_the_config_may_stand_elsewhere_in_config_json(tmp_path, key):
    said = {"quantization_config": AWQ} if key == "text_config" else AWQ
    assert opened_with(tmp_path, **{key: said}).quantization.name == "AWQ"


@pytest.mark.parametrize(
    "said",
    [
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        compressed() | {"config_groups": {}, "kv_cache_scheme": {"type": "float", "num_bits": 8}},
    ],
)
def test_scales_for_the_kv_cache_alone_leave_the_weights_floats(tmp_path, said):
    assert opened_with(tmp_path, said).quantization is None


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("hf_quant_config.json", *({"quantization": {"quant_algo": a}} for a in ("FP8", "NVFP4"))),
        ("quantize_config.json", {"bits": 4}, {"bits": 4, "checkpoint_format": "gptq_v2"}),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, {"w_bit": 4, "version": "GEMM"}),
    ],
)
def test_a_side_file_is_read_and_is_part_of_the_fingerprint(tmp_path, name, one, other):
    first, second = (opened_with(tmp_path, files={name: content}) for content in (one, other))
    assert first.quantization.schemes != second.quantization.schemes
    assert first.fingerprint != second.fingerprint


def test_a_side_file_adds_what_config_json_leaves_out(tmp_path):
    with pytest.raises(StartupError, match=r"Marlin, says its config\.json with quantize_config"):
        opened_with(tmp_path, GPTQ, {"quantize_config.json": {"is_marlin_format": True}})
