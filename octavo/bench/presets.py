"""The standard workloads, and the model shapes that the GPU's are run on."""

import json
from pathlib import Path
from typing import Any

from octavo.bench.workload import Span, Workload
from octavo_core.api.sampling_params import SamplingParams

PRESETS = {
    preset.name: preset
    for preset in (
        # For a GPU: one stream, a mixed batch, a uniform batch, and prefill alone.
        Workload(name="W1", count=1, inputs=Span(32, 32), outputs=Span(256, 256)),
        Workload(
            name="W2",
            count=256,
            inputs=Span(100, 1024),
            outputs=Span(100, 1024),
            params=SamplingParams(temperature=0.6, ignore_eos=True),
        ),
        Workload(name="W3", count=64, inputs=Span(1024, 1024), outputs=Span(256, 256)),
        Workload(name="W4", count=16, inputs=Span(4096, 4096), outputs=Span(1, 1)),
        # For a CPU: one stream, a mixed queue, a burst that shares a prefix, and a long prompt.
        Workload(name="C1", count=1, inputs=Span(32, 32), outputs=Span(64, 64)),
        Workload(name="C2", count=32, inputs=Span(32, 256), outputs=Span(16, 96), concurrency=16),
        Workload(name="C3", count=16, inputs=Span(16, 16), outputs=Span(16, 16), prefix_len=512),
        Workload(name="C4", count=1, inputs=Span(2048, 2048), outputs=Span(1, 1)),
    )
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama8b": {  # Llama-3.1-8B
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen0.6b": {  # Qwen3-0.6B
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
    },
}


def _compressed(packing: str, **scheme: dict[str, Any]) -> dict[str, Any]:
    """Llama-3.1-8B as llmcompressor quantises it: every linear layer but the head."""
    quantization = {
        "quant_method": "compressed-tensors",
        "format": packing,
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
    }
    return SHAPES["llama8b"] | {"quantization_config": quantization}


_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
QUANTIZED_SHAPES = {
    "llama8b-fp8": _compressed(
        "float-quantized",
        weights=_FP8 | {"strategy": "channel"},
        input_activations=_FP8 | {"strategy": "token", "dynamic": True},
    ),
    "llama8b-int4": _compressed(
        "pack-quantized", weights=_INT4 | {"strategy": "group", "group_size": 128}
    ),
}


def write_shape(config: dict[str, Any], folder: Path) -> Path:
    """Make `folder` a model that `--load-format dummy` can load."""
    usual = {"dtype": "bfloat16", "hidden_act": "silu", "bos_token_id": 1, "eos_token_id": 2}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(usual | config, indent=2))
    return folder
