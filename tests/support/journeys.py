"""The ways in which a request may pass through an engine, each checked against transformers.

Each takes an engine that drafts with n-grams, and transformers' model of the same checkpoint. The
texts run far past the windows of the small checkpoints.
"""

from itertools import count

import numpy as np
import torch

from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver, random_prompts

GREEDY = Sampling(max_tokens=20, logprobs=20)
NO_DRAFTS = [0]
BLOCK = 4


def alone(engine, reference):
    _greedy(Driver(engine, window=1, drafts=NO_DRAFTS), reference, random_prompts([23]))


def in_a_crowd(engine, reference):
    driver = Driver(engine, window=3, drafts=NO_DRAFTS, max_num_batched_tokens=32, max_num_seqs=4)
    _greedy(driver, reference, random_prompts([1, 41, 4, 9, 17, 2], seed=1))


def in_tiny_chunks(engine, reference):
    driver = Driver(engine, drafts=NO_DRAFTS, max_num_batched_tokens=3)
    _greedy(driver, reference, random_prompts([29, 14], seed=2))


def after_a_preemption(engine, reference):
    """The pool shrinks until the requests no longer fit together."""
    prompts = random_prompts([5, 6, 7, 9] * min(2, engine.spec.attention_ranks), seed=3)
    for shrunk in count():
        blocks = int(26 * len(engine.spec.kv_groups) * 0.75**shrunk)
        driver = Driver(engine, drafts=NO_DRAFTS, num_blocks=blocks, max_num_batched_tokens=8)
        if any(answer.preemptions for answer in _greedy(driver, reference, prompts)):
            return


def after_a_prefix_hit(engine, reference):
    driver, (first, more) = Driver(engine, drafts=NO_DRAFTS), random_prompts([34, 7], seed=4)
    [answer] = _greedy(driver, reference, [first])
    later = _greedy(driver, reference, [first + answer.token_ids + more, first + more, first])
    assert all(each.cached_tokens >= len(first) - 2 * BLOCK for each in later)


def with_drafts_rejected(engine, reference):
    """A text of two random tokens gives n-grams a match everywhere, and half their drafts fail."""
    coin = {"temperature": 100.0, "allowed_token_ids": frozenset({5, 77})}
    samplings = [Sampling(max_tokens=30, logprobs=20, seed=seed, **coin) for seed in range(3)]
    prompts = random_prompts([3, 13, 26], seed=5)
    answers = Driver(engine, drafts=[3, 1, 0, 2]).generate(prompts, samplings)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert 0 < answer.accepted < answer.drafted
        assert_logprobs(reference, prompt, answer)
    plain = Driver(engine, drafts=NO_DRAFTS).tokens(prompts, samplings)
    assert [answer.token_ids for answer in answers] == plain


JOURNEYS = [
    alone,
    in_a_crowd,
    in_tiny_chunks,
    after_a_preemption,
    after_a_prefix_hit,
    with_drafts_rejected,
]


@torch.inference_mode()
def assert_logprobs(reference, prompt, answer):
    """Returns transformers' best token at each place of the answer."""
    text = torch.tensor([prompt + answer.token_ids[:-1]])
    expected = reference(text, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()
    got = answer.logprobs
    np.testing.assert_allclose(got.top, np.take_along_axis(expected, got.top_ids, 1), atol=3e-4)
    np.testing.assert_allclose(got.top, -np.sort(-expected)[:, : got.top.shape[1]], atol=3e-4)
    return expected.argmax(-1).tolist()


def _greedy(driver, reference, prompts):
    answers = driver.generate(prompts, GREEDY)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.token_ids) == GREEDY.max_tokens, answer.error
        assert answer.token_ids == assert_logprobs(reference, prompt, answer)
    return answers
