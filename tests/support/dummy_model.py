"""A model that is only a config.json, for a real worker to fill with random weights."""

import json

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}
DUMMY = {"load_format": "dummy", "device": "cpu", "num_gpu_blocks_override": 256}


def write_dummy_model(folder):
    """`DUMMY` has the options that serve it."""
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder
