"""GGUF files give the logits of their dequantised weights in transformers."""

import json
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.checkpoint.gguf.file import FLOAT_TYPES, QUANTIZED_TYPES
from gpu_worker.checkpoint.gguf.weights import GGUFWeights
from gpu_worker.quantization.format import StoredMatrix
from gpu_worker.quantization.formats import format_of
from gpu_worker.quantization.formats import gguf as gguf_format
from tests.support import gguf_files
from tests.support.checkpoints import edit_config, edit_weights, reference_model, write_checkpoint
from tests.support.forms import FORMS
from tests.support.logits import CPU, load, logits_on_ranks, paged_logits, random_texts
from tests.support.opening import opened

TEXTS = random_texts([23])
# K types need rows of 256 weights.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
SIZES |= {"num_hidden_layers": 2, "head_dim": 32}
FEW_EXPERTS = {"num_local_experts": 3, "num_experts": 3, "moe_intermediate_size": 256}
FEW_EXPERTS["mlp_only_layers"] = []
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def assert_same_logits(path, folder, layouts=((1, False),)):
    with torch.inference_mode():
        expected = reference_model(folder)(torch.tensor(TEXTS), use_cache=False).logits[0]
    for layout in layouts:
        found = logits_on_ranks(path, *TEXTS, *layout)
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    return expected


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **SIZES | {"num_hidden_layers": 1})


@pytest.mark.parametrize("type", QUANTIZED_TYPES)
def test_any_bytes_of_a_type_are_the_weights_that_the_gguf_package_reads(
    llama, tmp_path, monkeypatch, type
):
    monkeypatch.setattr(gguf_format, "WEIGHTS_AT_ONCE", 256 * 50)
    name = "blk.0.ffn_up.weight"
    path = gguf_files.convert(llama, tmp_path / "m.gguf", lambda n: type if n == name else "F32")
    [stored] = [tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name]
    # As a scale of MXFP4, 255 is no number.
    stored.data[:] = np.random.default_rng(0).integers(0, 255, stored.data.shape, np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))[3:250:2]

    checkpoint = opened(path)
    weights = GGUFWeights(checkpoint.gguf, CPU, torch.float32)
    rows = StoredMatrix("model.layers.0.mlp.up_proj", 256, 256, range(3, 250, 2))
    matrix = format_of(checkpoint).read(rows, weights)
    assert format_of(checkpoint).forms == {matrix.form} == {FORMS[type]}
    finite = expected.isfinite()  # bytes may spell infinite scales
    assert finite.float().mean() > 0.9
    assert torch.equal(matrix.dequantize()[finite], expected[finite])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),  # tied
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("mixtral", {"num_local_experts": 3, "num_hidden_layers": 1}),
        ("qwen3_moe", FEW_EXPERTS),
    ],
)
def test_a_file_of_mixed_types_gives_the_logits_of_its_weights(tmp_path, family, config):
    folder = write_checkpoint(tmp_path / "model", family, **SIZES | config)
    floats = gguf_files.convert(gguf_files.make_weights_distinct(folder), tmp_path / "F32.gguf")
    types, kept = cycle(QUANTIZED_TYPES + FLOAT_TYPES), {}

    def type_of(name):
        if "_exps" in name:
            return "Q6_K" if "down" in name else "Q4_K"
        return "F32" if "norm" in name else kept.setdefault(name, next(types))

    path = gguf_files.convert(folder, tmp_path / "mixed.gguf", type_of)
    twin = gguf_files.write_dequantized(folder, floats, path, tmp_path / "twin")
    assert_same_logits(path, twin, [(1, False), (2, False)])


def test_random_weights_take_the_forms_of_the_file(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "mixtral", **SIZES | {"num_hidden_layers": 1})
    types = {"blk.0.ffn_down_exps.weight": "Q5_1", "blk.0.attn_v.weight": "F16"}
    path = gguf_files.convert(folder, tmp_path / "m.gguf", lambda name: types.get(name, "Q4_0"))
    format, layer = format_of(opened(path, load_format="dummy")), "model.layers.0"
    assert format.form(f"{layer}.block_sparse_moe.experts.2.w2") == FORMS["Q5_1"]
    assert format.form(f"{layer}.block_sparse_moe.experts.2.w3") == FORMS["Q4_0"]
    assert format.form(f"{layer}.self_attn.v_proj") is None
    assert paged_logits([load(path, load_format="dummy")], TEXTS)[0].isfinite().all()


_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_GEMMA4 = {"global_head_dim": 64, "vocab_size_per_layer_input": 131}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
# By name: a family, its config, and options of llama.cpp's converter.
CONVERTED = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}, {}),
    "fused": ("llama", {"attention_bias": True}, {"fuse_qkv": True}),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "mixtral": ("mixtral", {"num_local_experts": 3}, {}),
    "mistral3": (
        "ministral3",
        {"rope_parameters": _YARN | {"original_max_position_embeddings": 8, "factor": 32.0}},
        {},
    ),
    "qwen2": ("qwen2", {"rope_parameters": _YARN | {"beta_fast": 4.0}}, {}),
    "qwen3": ("qwen3", {"head_dim": 64}, {}),
    "qwen3moe": ("qwen3_moe", FEW_EXPERTS, {}),
    "qwen3vl": ("qwen3_vl", {"head_dim": 16, "num_attention_heads": 16}, {}),
    "qwen3vlmoe": ("qwen3_vl_moe", FEW_EXPERTS | {"head_dim": 16, "num_attention_heads": 16}, {}),
    "qwen35": ("qwen3_5", _DELTA_NET, {"no_mtp": True}),
    "qwen35moe": (
        "qwen3_5_moe",
        _DELTA_NET | FEW_EXPERTS | {"shared_expert_intermediate_size": 256},
        {"no_mtp": True, "fuse_gate_up_exps": True},
    ),
    "granite": ("granite", {}, {}),
    "granitemoe": ("granitemoe", {"num_local_experts": 3}, {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}, {}),
    "gemma3": (
        "gemma3",
        {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window_pattern": 6},
        {},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | {"num_hidden_layers": 6, "hidden_size_per_layer_input": 256},
        {},
    ),
    "gemma4moe": ("gemma4", _GEMMA4 | FEW_EXPERTS | {"num_hidden_layers": 3}, {}),
    "phi3": ("phi3", {"head_dim": 16, "num_attention_heads": 16}, {}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 3, "swiglu_limit": 7.0}, {}),
}
_MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
CONVERTED["mistral3"][1]["rope_parameters"] |= _MINISTRAL


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name, (family, config, _) in CONVERTED.items():
        gguf_files.make_weights_distinct(write_checkpoint(root / name, family, **SIZES | config))
        # For Gemma, the converter counts these.
        vocabulary = {"model": {"vocab": [""] * 131}, "added_tokens": []}
        (root / name / "tokenizer.json").write_text(json.dumps(vocabulary))
    edit_config(root / "mistral3", architectures=["Ministral3ForCausalLM"])
    swap_stacks(root / "qwen3vlmoe")  # to the way it was published, which the converter expects
    gguf_files.llama_cpp_convert({root / name: each[2] for name, each in CONVERTED.items()})
    swap_stacks(root / "qwen3vlmoe")
    return root


def swap_stacks(folder):
    stored = load_file(folder / "model.safetensors")
    edit_weights(folder, add={n: t.mT.contiguous() for n, t in stored.items() if ".experts." in n})


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_what_llama_cpp_converts_and_quantises_gives_transformers_logits(converted, tmp_path, name):
    floats = converted / f"{name}.gguf"
    assert_same_logits(floats, converted / name)
    type = "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M"
    path = gguf_files.llama_quantize(floats, tmp_path / "m.gguf", type)
    twin = gguf_files.write_dequantized(converted / name, floats, path, tmp_path / "twin")
    sparse = opened(path).config.experts is not None
    assert_same_logits(path, twin, [(1, False), (2, False), *[(2, True)] * sparse])


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "F16"])
def test_each_type_of_llama_quantize_gives_transformers_logits(converted, tmp_path, type):
    floats = converted / "llama3.gguf"
    path = gguf_files.llama_quantize(floats, tmp_path / "m.gguf", type)
    twin = gguf_files.write_dequantized(converted / "llama3", floats, path, tmp_path / "twin")
    expected = assert_same_logits(path, twin)
    found = paged_logits([load(path)], TEXTS)[0]  # the fastest kernels round activations to 8 bits
    assert (found - expected).norm() < 0.04 * expected.norm()
