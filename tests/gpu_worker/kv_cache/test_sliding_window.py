"""Five layers in six have a window. The real planner frees their blocks for the runner to reuse."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import SCENARIOS, Driver, load, load_with_graphs, poison, random_prompts

LAYERS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}


def write(folder, family, window, **sizes):
    own = {"use_sliding_window": True} if family == "qwen3" else {}
    return write_checkpoint(folder, family, sliding_window=window, **LAYERS | own | sizes)


@pytest.fixture(scope="module", params=["qwen3", "exaone4"], ids=["native", "transformers"])
def windowed(request, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("windowed"), request.param, window=9)
    return folder, reference_model(folder)


def peak_blocks(driver):
    """Finishes the driver's requests, and gives the most blocks that they held at once."""
    peak = 0
    while not driver.planner.idle:
        driver.step()
        peak = max(peak, driver.planner.kv_cache.used_blocks)
    return peak


def test_freed_blocks_change_no_token_however_requests_are_scheduled(windowed):
    folder, reference = windowed
    prompts = random_prompts([70, 3, 41, 9])
    expected = [greedy(reference, prompt, 14) for prompt in prompts]
    runner = load(folder, spec_method="ngram", max_num_batched_tokens=16, max_model_len=100)
    assert [group.window for group in runner.spec.kv_groups] == [None, 9, 9, 9, 9, 9]
    tight = {"num_blocks": 62, "window": 3}
    for options in (SCENARIOS["window 1"], SCENARIOS["tiny chunks"], tight):
        poison(runner.model_forward)
        driver = Driver(runner, drafts=[3, 0], **options)
        assert driver.tokens(prompts, Sampling(max_tokens=14)) == expected


def test_plans_of_several_steps_pass_the_window_and_reach_the_end_of_the_context(windowed):
    folder, reference = windowed
    runner, prompts = load(folder, max_model_len=40), random_prompts([3, 18])
    poison(runner.model_forward)
    driver = Driver(runner, window=3, steps=11)
    tokens = driver.tokens(prompts, [Sampling(max_tokens=40 - len(each)) for each in prompts])
    assert tokens == [greedy(reference, each, 40 - len(each)) for each in prompts]
    assert max(result.counts.max() for result in driver.results) == 11


def test_graphs_follow_each_groups_blocks(tmp_path):
    folder, prompts = write(tmp_path, "qwen3", window=9), random_prompts([30, 5])
    runner = load_with_graphs(folder, "cpu", max_num_seqs=2, max_num_batched_tokens=16)
    poison(runner.model_forward)
    expected = [greedy(reference_model(folder), prompt, 8) for prompt in prompts]
    assert Driver(runner).tokens(prompts, Sampling(max_tokens=8)) == expected


def test_a_context_longer_than_the_pool_is_served_and_its_next_turn_hits(windowed):
    folder, reference = windowed
    runner = load(folder, num_gpu_blocks_override=20, max_num_batched_tokens=8)  # 80 tokens
    assert runner.spec.model.max_model_len == 256
    [prompt], driver = random_prompts([200]), Driver(runner)
    poison(runner.model_forward)
    [first] = driver.generate([prompt], Sampling(max_tokens=10))
    assert first.token_ids == greedy(reference, prompt, 10)
    follow_up = [*prompt, *first.token_ids, 5, 6, 7]
    [second] = driver.generate([follow_up], Sampling(max_tokens=10))
    assert second.cached_tokens == 208
    assert second.token_ids == greedy(reference, follow_up, 10)


def test_with_a_draft_model_every_layer_keeps_its_blocks(windowed, tiny_folder):
    folder, reference = windowed
    runner, [prompt] = load(folder, spec_model=str(tiny_folder)), random_prompts([40])
    assert [group.window for group in runner.spec.kv_groups] == [None]
    tokens = Driver(runner, drafts=[2]).tokens([prompt], Sampling(max_tokens=8))
    assert tokens == [greedy(reference, prompt, 8)]


@torch.inference_mode()
def greedy_in_chunks(folder, prompt, count):
    """transformers' tokens for a prompt whose whole attention matrix would not fit in memory."""
    model, cache, tokens = AutoModelForCausalLM.from_pretrained(folder), None, []
    chunks = [prompt[start : start + 1000] for start in range(0, len(prompt), 1000)]
    while len(tokens) < count:
        ids = chunks.pop(0) if chunks else tokens[-1:]
        output = model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        tokens += [] if chunks else [int(output.logits[0, -1].argmax())]
    return tokens


@pytest.mark.slow
def test_32000_tokens_hold_under_a_quarter_of_the_kv_of_full_layers(tmp_path):
    folder = write(tmp_path, "qwen3", window=1024, max_position_embeddings=32_768, head_dim=16)
    runner = load(folder, block_size=16, num_gpu_blocks_override=2048)
    [prompt], driver = random_prompts([32_000]), Driver(runner)
    poison(runner.model_forward)
    first = driver.submit(prompt, Sampling(max_tokens=16))
    share = peak_blocks(driver) / (6 * 32_000 / 16)
    print(f"It held {share:.1%} of what six full layers would.")
    assert share < 0.25
    assert first.token_ids == greedy_in_chunks(folder, prompt, 16)
    [second] = driver.generate([prompt], Sampling(max_tokens=16))
    assert (second.cached_tokens, second.token_ids) == (31_984, first.token_ids)
