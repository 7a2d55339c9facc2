"""Drafts decide how many tokens a step yields, and never which."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.kernels.host_call import on_host
from gpu_worker.models.model import ForwardOutput
from octavo_core.protocol.request import End, Sampling
from tests.support.checkpoints import greedy
from tests.support.driving import (
    SCENARIOS,
    Driver,
    assert_same_answers,
    each_alone,
    load,
    mixed_requests,
    poison,
    random_prompts,
    watch_layouts,
)


def requests():
    """The usual mix, and two whose few tokens repeat, which gives n-gram something to find."""
    prompts, samplings = mixed_requests()
    few = dict.fromkeys([3, 4], 30.0)
    return [*prompts, [3, 4, 4] * 3, [4, 3, 3, 3]], [
        *samplings,
        Sampling(max_tokens=40, logit_bias=few, logprobs=2, frequency_penalty=0.1),
        Sampling(max_tokens=40, logit_bias=few, temperature=1.0, seed=9),
    ]


@pytest.fixture(scope="module")
def plain(tiny_runner):
    return each_alone(tiny_runner, *requests())


@pytest.fixture(scope="module")
def blurred_folder(tiny_folder, tmp_path_factory):
    """The model with noise on its weights: a drafter that is often right and often wrong."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("blurred") / "model")
    noise = torch.Generator().manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    blurred = {
        name: weight * (1 + 0.05 * torch.randn(weight.shape, generator=noise))
        for name, weight in weights.items()
    }
    (folder / "model.safetensors").unlink()
    save_file(blurred, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=["ngram", "draft model"])
def runner(request, tiny_folder, blurred_folder):
    if request.param == "ngram":
        return load(tiny_folder, spec_method="ngram")
    return load(tiny_folder, spec_model=str(blurred_folder))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_answers_are_those_of_plain_decoding(runner, plain, scenario):
    poison(runner.model_forward)
    answers = Driver(runner, drafts=[3, 7, 0, 1], **SCENARIOS[scenario]).generate(*requests())
    assert_same_answers(answers, plain)
    assert 0 < sum(a.accepted for a in answers) < sum(a.drafted for a in answers)
    assert any(answer.preemptions for answer in answers) == (scenario == "tight pool")


def test_cache_hits_and_the_real_policy_change_no_answer(runner, plain):
    driver = Driver(runner)
    assert_same_answers(driver.generate(*requests()), plain)
    again = driver.generate(*requests())
    assert_same_answers(again, plain)
    assert again[4].cached_tokens == 36


def test_blocks_filled_through_drafts_serve_the_next_turn(runner, tiny_reference):
    prompts, samplings = requests()
    driver = Driver(runner, drafts=[5])
    [first] = driver.generate(prompts[-1:], samplings[-1])
    longer = prompts[-1] + first.token_ids
    [second] = driver.generate([longer], Sampling(max_tokens=8))
    assert first.accepted
    assert second.cached_tokens == 40
    assert second.token_ids == greedy(tiny_reference, longer, 8)


@pytest.fixture(scope="module")
def self_drafting(tiny_folder):
    """Every draft is right. Context and pool hold 21 tokens."""
    return load(tiny_folder, spec_model=str(tiny_folder), num_gpu_blocks_override=5)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("prompt_len", [1, 3, 4, 17, 19, 20])
def test_drafts_cross_blocks_and_stop_at_the_context_limit(
    self_drafting, tiny_reference, prompt_len, window
):
    [prompt], count = random_prompts([prompt_len]), 21 - prompt_len
    driver = Driver(self_drafting, drafts=[7], window=window)
    [answer] = driver.generate([prompt], Sampling(max_tokens=count))
    assert answer.token_ids == greedy(tiny_reference, prompt, count)
    assert answer.accepted == answer.drafted
    assert bool(answer.drafted) == (count > 2)


def test_a_stop_among_accepted_drafts_ends_tokens_and_logprobs_there(self_drafting, tiny_reference):
    wanted = greedy(tiny_reference, [5, 9], 4)
    sampling = Sampling(max_tokens=15, stop_ids=frozenset(wanted[-1:]), logprobs=1)
    driver = Driver(self_drafting, drafts=[7], window=1)
    [answer] = driver.generate([[5, 9]], sampling)
    assert driver.results[-1].counts.tolist() == [8]
    assert (answer.token_ids, answer.end, len(answer.logprobs.chosen)) == (wanted, End.STOP, 4)


@pytest.mark.parametrize("replayed", [False, True])
def test_a_failure_behind_accepted_drafts_comes_where_plain_decoding_has_it(
    self_drafting, tiny_reference, monkeypatch, replayed
):
    wanted = greedy(tiny_reference, [1, 2], 4)
    model = self_drafting.model_forward.model
    forward = model.forward

    def nan_from_position_five(batch, *rest):
        def spoil(hidden):
            return hidden.masked_fill_(batch.positions[: len(hidden), None] >= 5, torch.nan)

        return ForwardOutput(on_host(spoil, forward(batch, *rest).hidden))

    monkeypatch.setattr(model, "forward", nan_from_position_five)
    monkeypatch.setattr(self_drafting.model_forward, "replay", None)
    if replayed:
        self_drafting.record(model.ops.launcher)
    for drafts in (0, 7):
        [answer] = Driver(self_drafting, drafts=[drafts]).generate(
            [[1, 2]], Sampling(max_tokens=15)
        )
        assert (answer.token_ids, answer.end) == (wanted, End.FAILED)


@pytest.mark.parametrize(("trims", "tokens"), [(True, 1), (False, 6)])
def test_a_cpu_computes_no_place_for_a_draft_that_was_not_made(
    tiny_folder, monkeypatch, trims, tokens
):
    runner = load(tiny_folder, spec_method="ngram", enforce_eager=True)
    runner.speculator.trims = trims
    layouts = watch_layouts(runner.model_forward, monkeypatch)
    driver = Driver(runner, drafts=[5], window=1)
    driver.generate([[1, 2, 3]], Sampling(max_tokens=9))
    result = driver.results[1]
    assert (layouts[1].num_tokens, result.drafted.tolist(), result.empty_draft_slots) == (
        tokens,
        [0],
        tokens - 1,
    )
