"""A model that drafts for itself is always right, unless its own KV is missing or stale."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from gpu_worker.speculation.pairing import open_draft
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.checkpoints import edit_config, greedy
from tests.support.driving import (
    SCENARIOS,
    Driver,
    load,
    mixed_requests,
    poison,
    random_prompts,
    watch_layouts,
)


@pytest.fixture(scope="module")
def runner(tiny_folder):
    return load(tiny_folder, spec_model=str(tiny_folder))


@pytest.fixture
def draft_passes(runner, monkeypatch):
    """The layout of each pass of the draft model, whose pool starts full of NaN."""
    poison(runner.speculator.drafter.model_forward)
    return watch_layouts(runner.speculator.drafter.model_forward, monkeypatch)


def edited_copy(folder, destination, edit_weight=None, **config):
    edit_config(shutil.copytree(folder, destination), **config)
    if edit_weight:
        weights = load_file(folder / "model.safetensors")
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name] = edit_weight(weights[name]).contiguous()
        save_file(weights, destination / "model.safetensors")
    return str(destination)


@pytest.mark.parametrize(
    ("scenario", "drafts"),
    [
        ("window 1", [4]),
        ("window 3", [0, 0, 0, 0, 0, 0, 2]),
        ("tiny chunks", [1, 0, 7]),
        ("tight pool", [1, 0, 7]),
    ],
    ids=str,
)
def test_its_kv_is_right_however_drafting_comes_and_goes(runner, draft_passes, scenario, drafts):
    driver = Driver(runner, drafts=drafts, **SCENARIOS[scenario])
    prompts, samplings = mixed_requests()
    # The second round hits the cache, and the third takes over its blocks for other tokens.
    for each in (prompts, prompts, [[130 - token for token in prompt] for prompt in prompts]):
        driver.generate(each, samplings)
    for result in driver.results:
        sampled = result.counts > 0
        assert (result.counts[sampled] == 1 + result.drafted[sampled]).all()
    assert sum(result.drafted.sum() for result in driver.results) > 10


def test_it_computes_nothing_until_drafts_are_asked_for(runner, draft_passes):
    Driver(runner, drafts=[0]).generate(*mixed_requests())
    assert draft_passes == []


def test_a_prefix_that_only_the_large_model_has_cached_is_computed_then_shared(
    runner, draft_passes
):
    [prompt], sampling = random_prompts([41]), Sampling(max_tokens=4)
    driver = Driver(runner, drafts=[2])
    driver.generate([prompt], Sampling(max_tokens=1))
    assert draft_passes == []
    for tokens in ([41, 1 + 2 + 2, 3], [2 + 2 + 2, 3]):
        answers = driver.generate([prompt] * 3, sampling)
        assert [(a.cached_tokens, a.drafted, a.accepted) for a in answers] == [(40, 2, 2)] * 3
        assert [layout.num_tokens for layout in draft_passes] == tokens
        draft_passes.clear()


def test_a_long_prompt_is_caught_up_on_one_budget_a_step(tiny_folder, tiny_reference):
    runner = load(tiny_folder, spec_model=str(tiny_folder), max_num_batched_tokens=16)
    poison(runner.speculator.drafter.model_forward)
    [prompt] = random_prompts([60])
    driver = Driver(runner, drafts=[3], window=1)
    assert driver.tokens([prompt], Sampling(max_tokens=13)) == [greedy(tiny_reference, prompt, 13)]
    assert [int(result.counts[0]) for result in driver.results[4:9]] == [1, 1, 1, 4, 4]


def test_drafts_end_where_the_draft_models_context_does(tiny_folder, tiny_reference, tmp_path):
    short = edited_copy(tiny_folder, tmp_path / "short", max_position_embeddings=14)
    driver = Driver(load(tiny_folder, spec_model=short), drafts=[5], window=1)
    prompts = random_prompts([5, 30])
    within, beyond = driver.generate(prompts, Sampling(max_tokens=25))
    assert [within.token_ids, beyond.token_ids] == [greedy(tiny_reference, p, 25) for p in prompts]
    assert (within.drafted, within.accepted, beyond.drafted) == (5 + 3, 5 + 3, 0)


@pytest.mark.parametrize("size", [120, 140])
def test_a_vocabulary_that_is_padded_differently_is_accepted(
    tiny_folder, tiny_runner, tmp_path, size
):
    def resize(weight):
        return torch.cat([weight, 50 * weight])[:size]

    padded = edited_copy(tiny_folder, tmp_path / "padded", resize, vocab_size=size)
    prompts = [[1, 2, 3], [130, 125, 4]]
    sampling = Sampling(max_tokens=20, temperature=1.0, logit_bias={130: 1.0})
    answers = Driver(load(tiny_folder, spec_model=padded), drafts=[3]).generate(prompts, sampling)
    assert [a.token_ids for a in answers] == Driver(tiny_runner).tokens(prompts, sampling)
    assert answers[0].accepted


def test_a_draft_model_with_another_tokenizer_is_refused(worded_folder, tmp_path):
    other = edited_copy(worded_folder, tmp_path / "other")
    path = tmp_path / "other" / "tokenizer.json"
    definition = json.loads(path.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(definition))
    with pytest.raises(StartupError, match=r"another tokenizer.*--spec-model"):
        load(worded_folder, spec_model=other)


@pytest.mark.slow
def test_a_draft_model_need_not_know_tokens_that_it_has_no_rows_for(worded_folder, tmp_path):
    """The GGUF file of a small Gemma 3 ends before the large ones' token for an image."""
    larger = AutoTokenizer.from_pretrained(worded_folder)
    draft = edited_copy(worded_folder, tmp_path / "draft", vocab_size=len(larger))
    larger.add_tokens("<image>", special_tokens=True)
    larger.save_pretrained(tmp_path / "larger")
    tokenizer = Tokenizer(bundle_tokenizer(tmp_path / "larger"))
    assert open_draft(draft, WorkerSettings(), tokenizer).config.vocab_size < tokenizer.vocab_size


def test_a_draft_model_in_8_bits_is_nearly_always_right_and_changes_no_token(
    tiny_folder, tiny_reference
):
    runner = load(tiny_folder, spec_model=str(tiny_folder), spec_quantization="auto")
    prompts = random_prompts([9, 20, 3])
    answers = Driver(runner, drafts=[1]).generate(prompts, Sampling(max_tokens=60))
    assert [a.token_ids for a in answers] == [greedy(tiny_reference, p, 60) for p in prompts]
    assert 0.7 < sum(a.accepted for a in answers) / sum(a.drafted for a in answers) < 1
