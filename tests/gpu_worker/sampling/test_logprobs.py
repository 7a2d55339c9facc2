import numpy as np
import pytest
import torch

from gpu_worker.sampling import logprobs
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import SCENARIOS, Driver, load, random_prompts


def assert_are_the_models_own(reported, reference, tokens, start, k):
    """`reported` covers tokens[start:]."""
    with torch.no_grad():
        table = reference(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(1)
    chosen = table[range(len(table)), tokens[start:]]
    np.testing.assert_allclose(reported.chosen, chosen, atol=1e-4)
    np.testing.assert_allclose(reported.top, table.topk(k).values, atol=1e-4)
    np.testing.assert_array_equal(reported.top_ids, table.topk(k).indices)


@pytest.mark.parametrize("scenario", ["window 3", "tiny chunks", "tight pool"])
def test_logprobs_are_those_of_transformers_whatever_the_settings(
    tiny_runner, tiny_reference, scenario
):
    prompts = random_prompts([2, 30, 11, 19])
    distortions = {"temperature": 0.5, "top_k": 3, "presence_penalty": 2.0, "logit_bias": {1: 4.0}}
    samplings = [
        Sampling(max_tokens=20, logprobs=k, prompt_logprobs=5 - k, **distortions)
        for k in (0, 1, 5, 2)
    ]
    answers = Driver(tiny_runner, **SCENARIOS[scenario]).generate(prompts, samplings)
    for prompt, s, answer in zip(prompts, samplings, answers, strict=True):
        whole = prompt + answer.token_ids
        assert_are_the_models_own(answer.logprobs, tiny_reference, whole, len(prompt), s.logprobs)
        of_prompt = answer.prompt_logprobs
        assert_are_the_models_own(of_prompt, tiny_reference, prompt, 1, s.prompt_logprobs)


def test_a_greedy_token_has_exactly_the_best_logprob(tiny_runner):
    [answer] = Driver(tiny_runner).generate([[1, 2]], Sampling(max_tokens=8, logprobs=1))
    assert answer.logprobs.chosen.tolist() == answer.logprobs.top[:, 0].tolist()


def test_a_prompt_of_one_token_has_no_logprobs(tiny_runner):
    [answer] = Driver(tiny_runner).generate([[1]], Sampling(max_tokens=2, prompt_logprobs=1))
    assert (answer.prompt_logprobs, len(answer.token_ids)) == (None, 2)


def test_more_alternatives_than_tokens_gives_the_whole_vocabulary(tmp_path):
    runner = load(write_checkpoint(tmp_path, vocab_size=17))
    [answer] = Driver(runner).generate([[1]], Sampling(max_tokens=1, logprobs=20))
    assert sorted(answer.logprobs.top_ids[0]) == list(range(17))


def test_the_longest_prompt_has_its_logits_made_in_chunks(tiny_runner, tiny_reference, monkeypatch):
    model, sizes = tiny_runner.model_forward.model, []
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda hidden: sizes.append(len(hidden)) or logits(hidden))
    monkeypatch.setattr(logprobs, "PROMPT_CHUNK", 50)
    [prompt] = random_prompts([255])
    [answer] = Driver(tiny_runner).generate([prompt], Sampling(max_tokens=1, prompt_logprobs=1))
    assert max(sizes) == 50
    assert_are_the_models_own(answer.prompt_logprobs, tiny_reference, prompt, 1, 1)
