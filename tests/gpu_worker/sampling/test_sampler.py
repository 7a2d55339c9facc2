"""Every sampling option, against transformers' logits processors or its defining formula."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import chisquare

from octavo_core.protocol.request import End, Sampling
from tests.support.driving import Driver, bad_words, load, random_prompts

[PROMPT] = random_prompts([30], seed=3)


def exact_distribution(reference, prompt, output, s):
    """The probabilities of the next token; at temperature 0, those at temperature 1."""
    ids = torch.tensor([[*prompt, *output]])
    with torch.no_grad():
        scores = reference(ids).logits[:, -1]
    if s.logit_bias:
        biases = {(token,): bias for token, bias in s.logit_bias.items()}
        scores = hf.SequenceBiasLogitsProcessor(biases)(ids, scores)
    if s.min_tokens:
        minimum = hf.MinNewTokensLengthLogitsProcessor(len(prompt), s.min_tokens, list(s.stop_ids))
        scores = minimum(ids, scores)
    if s.bad_words:  # they are matched against the output alone, so no token stands for the prompt
        forbid = hf.NoBadWordsLogitsProcessor([list(word.token_ids) for word in s.bad_words])
        scores = forbid(torch.tensor([[-1, *output]]), scores)
    if s.allowed_token_ids:
        allowed = list(s.allowed_token_ids)
        scores = hf.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1)(ids, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(s.repetition_penalty)(ids, scores)
    for token, count in Counter(output).items():  # OpenAI's formula
        scores[0, token] -= count * s.frequency_penalty + s.presence_penalty
    scores = hf.TemperatureLogitsWarper(s.temperature or 1.0)(ids, scores)
    scores = hf.TopKLogitsWarper(s.top_k or scores.shape[1])(ids, scores)
    scores = hf.TopPLogitsWarper(s.top_p)(ids, scores)
    scores = hf.MinPLogitsWarper(s.min_p)(ids, scores)
    return scores[0].double().softmax(0).numpy()


def test_biases_and_penalties_of_one_batch_each_follow_their_definition(
    tiny_runner, tiny_reference
):
    options = [
        {},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": -0.9},
        {"presence_penalty": -2.0},
        {"logit_bias": {4: 3.0, 130: 2.5, PROMPT[0]: -100.0}},
        {"logit_bias": {4: 9.0}, "frequency_penalty": 1.0, "repetition_penalty": 1.5},
        {"logit_bias": {4: 9.0}, "presence_penalty": 2.0, "frequency_penalty": 2.0},
        {"allowed_token_ids": frozenset({0, 31, 32, 130})},
        {"logit_bias": {4: 30.0, 5: 20.0}, "bad_words": bad_words([4, 4, 4], [5, 4], [6])},
        {"logit_bias": {4: 30.0}, "bad_words": bad_words([PROMPT[-1], 4], [4, 4])},
        {"allowed_token_ids": frozenset({4, 5, 6}), "bad_words": bad_words([4], [5, 5])},
    ]
    samplings = [Sampling(max_tokens=16, **each) for each in options]
    outputs = Driver(tiny_runner).tokens([PROMPT] * len(options), samplings)
    assert len({tuple(output) for output in outputs}) == len(options)
    for sampling, output in zip(samplings, outputs, strict=True):
        for index, token in enumerate(output):
            wanted = exact_distribution(tiny_reference, PROMPT, output[:index], sampling)
            assert token == wanted.argmax(), (sampling, index)


def test_listed_tokens_get_the_models_own_logprobs(tiny_runner, tiny_reference):
    listed = (130, 0, 17)
    sampling = Sampling(
        max_tokens=4,
        logprobs=3,
        logprob_token_ids=listed,
        prompt_logprobs=1,
        allowed_token_ids=frozenset({5, 17}),
    )
    [answer] = Driver(tiny_runner).generate([PROMPT], sampling)
    with torch.no_grad():
        ids = torch.tensor([[*PROMPT, *answer.token_ids[:-1]]])
        wanted = tiny_reference(ids).logits[0].log_softmax(-1).numpy()
    assert answer.logprobs.top_ids.tolist() == [list(listed)] * 4
    np.testing.assert_allclose(answer.logprobs.top, wanted[-4:, listed], atol=1e-3)
    assert answer.prompt_logprobs.top_ids[:, 0].tolist() == wanted[:-4].argmax(1).tolist()


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_a_stop_token_comes_as_soon_as_min_tokens_allows(tiny_runner, min_tokens):
    sampling = Sampling(
        max_tokens=9, min_tokens=min_tokens, stop_ids=frozenset({8}), logit_bias={8: 100.0}
    )
    [answer] = Driver(tiny_runner, window=3).generate([PROMPT], sampling)
    assert (answer.token_ids.index(8), answer.end) == (min_tokens, End.STOP)


@pytest.fixture(scope="module")
def wide_runner(tiny_folder):
    return load(tiny_folder, max_num_seqs=256, num_gpu_blocks_override=1024)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 6},
        {"temperature": 1.4, "top_p": 0.5},
        {"temperature": 0.9, "min_p": 0.2},
        {"temperature": 1.2, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2.0},
    ],
)
@pytest.mark.parametrize("varied", ["seed", "choice"])
def test_frequencies_fit_the_exact_distribution(wide_runner, tiny_reference, options, varied):
    draws, prompt = 1500, PROMPT[:5]
    sampling = Sampling(max_tokens=1, **options)
    samplings = [replace(sampling, **{varied: index}) for index in range(draws)]
    tokens = np.ravel(Driver(wide_runner).tokens([prompt] * draws, samplings))
    observed = np.bincount(tokens, minlength=131)
    expected = draws * exact_distribution(tiny_reference, prompt, [], sampling)
    assert not observed[expected == 0].any()
    # The test is valid only for cells that expect five or more, so the rare tokens share one.
    cells = np.where(expected >= 5, np.arange(131), expected.argmax())
    observed, expected = np.bincount(cells, observed), np.bincount(cells, expected)
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_each_position_draws_fresh_noise(tiny_runner):
    two_equal_tokens = Sampling(max_tokens=60, temperature=1e3, logit_bias={1: 1e5, 2: 1e5})
    [output] = Driver(tiny_runner).tokens([PROMPT], two_equal_tokens)
    assert 15 < output.count(1) < 45
    assert output.count(1) + output.count(2) == 60


def test_top_k_past_the_vocabulary_is_no_limit(tiny_runner):
    free = Sampling(max_tokens=10, temperature=2.0, seed=2**63 - 1)
    unlimited, limited = Driver(tiny_runner).tokens(
        [PROMPT] * 2, [free, replace(free, top_k=2**40)]
    )
    assert unlimited == limited
