"""Adapters give peft's tokens on replicas of several real ranks."""

from contextlib import closing

import pytest

from tests.support.adapters import models_of, train_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import random_prompts
from tests.support.replicas import start
from tests.support.serving_adapters import SETTINGS, assert_as_in_peft, generate

pytestmark = pytest.mark.slow
PROMPTS = random_prompts([9, 1, 23, 5, 14, 3, 30, 7, 11])
LORA = {"enable_lora": True, "max_loras": 3, "kernel_check": "strict"}


def assert_serves(engine, base, folder, settings):
    folders = [None] + [
        train_adapter(base, folder / str(seed), seed=seed, **each)
        for seed, each in enumerate(settings)
    ]
    prompts = PROMPTS[: len(folders)]
    answers, _ = generate(engine, folders, prompts, window=3, max_num_batched_tokens=32)
    for each in zip(answers, prompts, models_of(base, folders), strict=True):
        assert_as_in_peft(*each)


def test_two_stages_of_two_ranks_that_share_one_kv_head(tmp_path):
    base = write_checkpoint(tmp_path / "base", "qwen2", num_key_value_heads=1)
    tied = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    with closing(start(base, 2, 2, **LORA)) as engine:
        assert_serves(engine, base, tmp_path, [*SETTINGS[1:], tied])


def test_attention_ranks_of_two_each_over_a_hybrid_with_experts(tmp_path):
    base = write_checkpoint(tmp_path / "base", "qwen3_next")
    mixers = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
    shared = [
        f"model.layers.1.mlp.shared_expert{end}" for end in (".up_proj", ".down_proj", "_gate")
    ]
    router = {"target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 40}}
    settings = [{"target_modules": mixers}, {"target_modules": [*shared, "lm_head"]}]
    settings.append({"target_modules": [], **router})
    with closing(start(base, 2, parallel={"data_parallel_attention_size": 2}, **LORA)) as engine:
        assert_serves(engine, base, tmp_path, settings)
