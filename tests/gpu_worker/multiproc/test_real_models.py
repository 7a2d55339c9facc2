"""Replicas of real models on gloo give transformers' greedy tokens in float32."""

import json
from contextlib import closing
from functools import cache

import pytest
import torch
from openai import OpenAI
from transformers import AutoTokenizer

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, random_prompts
from tests.support.replicas import start

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = [
    "The three primary colours are",
    "def fibonacci(n):",
    "In 1815 the volcano Tambora erupted, and the year that followed had no summer. Crops",
]
TOKENS = 16


@cache
def transformers_answers(model):
    folder = open_checkpoint(model, WorkerSettings()).folder
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    reference = reference_model(folder)
    return prompts, [greedy(reference, prompt, TOKENS) for prompt in prompts]


def generated(engine, prompts, tokens=TOKENS):
    with closing(engine):
        driver = Driver(engine, max_num_batched_tokens=16)
        return driver.tokens(prompts, Sampling(max_tokens=tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (SMOLLM, {"tensor": 3}),
        (SMOLLM, {"tensor": 2}),  # 9 heads over 3 do not halve
        (SMOLLM, {"stages": 2}),
        (GRANITE, {}),
        (GRANITE, {"tensor": 2, "experts": True}),
        ("openai-community/gpt2", {}),
    ],
    ids=str,
)
def test_a_published_model_gives_transformers_tokens(model, layout):
    prompts, expected = transformers_answers(model)
    assert generated(start(model, **layout), prompts) == expected


def test_exaone_4_past_its_window_through_the_fallback(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    config = {"layer_types": kinds, "tie_word_embeddings": False}
    write_checkpoint(tmp_path, "exaone4", sliding_window=8, **config)
    reference, prompts = reference_model(tmp_path), random_prompts([23, 3, 40])
    expected = [greedy(reference, prompt, 24) for prompt in prompts]
    assert generated(start(tmp_path), prompts, 24) == expected


@pytest.mark.slow
def test_granite_calls_a_tool_with_its_experts_on_two_ranks(cluster):
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "rank_timeout": 60}
    server = cluster.serve(GRANITE, device="cpu", num_gpu_blocks_override=64, **layout).ready()
    city = {"type": "string", "description": "Name of the city"}
    weather = {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": city}, "required": ["city"]},
    }
    answer = OpenAI(base_url=f"{server.http_url}/v1", api_key="none").chat.completions.create(
        model=GRANITE,
        messages=[{"role": "user", "content": "What is the weather in Lisbon right now?"}],
        tools=[{"type": "function", "function": weather}],
        temperature=0,
        max_tokens=64,
    )
    [choice] = answer.choices
    assert choice.finish_reason == "tool_calls", choice
    [call] = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout", [{"tensor": 2}, {"tensor": 2, "experts": True}, {"stages": 2}], ids=str
)
def test_two_gpus_over_nccl_with_graphs(tmp_path, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    reference = reference_model(write_checkpoint(tmp_path, "qwen3_moe"))
    prompts = random_prompts([23, 5, 40])
    expected = [greedy(reference, prompt, TOKENS) for prompt in prompts]
    assert generated(start(tmp_path, device="cuda", dtype="float32", **layout), prompts) == expected
