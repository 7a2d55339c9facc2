"""What a request really takes of a worker's memory, against what its architecture needs.

Each model is loaded with its published layers and heads. Only what no cache depends on is shrunk.
The need is worked out from the config alone, for 16-bit KV and float32 recurrent state.
"""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver, load
from tests.support.fake_engine import FakeEngine
from tests.support.published import deepseek, gemma, qwen_hybrid

CONTEXT = 65_536
NARROW = {
    "hidden_size": 16,
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "q_lora_rank": 16,
    "num_experts": 16,
    "n_routed_experts": 16,
    "max_position_embeddings": CONTEXT,
}


def latent_need(config, tokens):
    width = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    return 2 * config["num_hidden_layers"] * width * tokens


def gemma_need(config, tokens):
    owners = config["layer_types"][: config["num_hidden_layers"] - config["num_kv_shared_layers"]]
    heads = config["num_key_value_heads"]
    local = heads * config["head_dim"] * min(tokens, config["sliding_window"])
    whole = (config["num_global_key_value_heads"] or heads) * config["global_head_dim"] * tokens
    return 2 * 2 * sum(whole if kind == "full_attention" else local for kind in owners)


def hybrid_need(config, tokens):
    attending = config["num_hidden_layers"] // config["full_attention_interval"]
    kv = 2 * 2 * config["num_key_value_heads"] * config["head_dim"] * tokens
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    state = 4 * values * config["linear_key_head_dim"]
    convolved = 2 * (2 * keys + values) * (config["linear_conv_kernel_dim"] - 1)
    return attending * kv + (config["num_hidden_layers"] - attending) * (state + convolved)


def cases(module, word, need, quick):
    return [
        pytest.param(config, need, id=name, marks=() if quick in name else pytest.mark.slow)
        for name, config in module.CONFIGS.items()
        if word in name
    ]


def held_bytes(runner, tokens):
    """By a request that is decoding at that length, under the real planner."""
    model = replace(runner.spec.model, max_model_len=CONTEXT)
    spec = replace(runner.spec, model=model, num_blocks=20_000)
    driver = Driver(FakeEngine(spec, check_kv=False), window=1)
    answer = driver.submit([1] * (tokens - 40), Sampling(max_tokens=50))
    while len(answer.token_ids) < 40:
        driver.step()
    pool = runner.model_forward.pool
    block_bytes = pool._memory.untyped_storage().nbytes() / runner.spec.num_blocks
    return driver.planner.kv_cache.used_blocks * block_bytes + pool.slots[0].nbytes


@pytest.mark.parametrize(
    ("config", "need"),
    [
        *cases(deepseek, "DeepSeek-V3", latent_need, quick="V3"),
        *cases(gemma, "gemma-4", gemma_need, quick="26B"),
        *cases(qwen_hybrid, "Qwen3", hybrid_need, quick="0.8B"),
    ],
)
def test_a_request_holds_within_a_tenth_of_what_its_architecture_needs(config, need, tmp_path):
    text = config.get("text_config", config)
    narrow = text | {key: value for key, value in NARROW.items() if text.get(key)}
    if "kv_lora_rank" in text:
        narrow |= {"num_attention_heads": 2, "num_key_value_heads": 2, "quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(narrow))
    settings = {"load_format": "dummy", "dtype": "bfloat16", "block_size": 16, "max_num_seqs": 1}
    with closing(load(tmp_path, num_gpu_blocks_override=4, **settings)) as runner:
        for tokens in (500, 3000, 60_000):
            held, needed = held_bytes(runner, tokens), need(text, tokens)
            print(
                f"{tokens} tokens: {held / tokens:,.0f} bytes each, {held / needed:.3f} of the need"
            )
            assert 0.99 * needed <= held <= 1.1 * needed
