"""SmolLM2-135M-Instruct in float32, against transformers, on every path a request can take."""

import pytest
from transformers import AutoTokenizer

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model
from tests.support.driving import Driver, each_alone, load
from tests.support.fake_engine import MODEL

TOKENS = 12
TEXTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n", "Once"]
SAMPLINGS = [Sampling(max_tokens=TOKENS)] * 3 + [
    Sampling(max_tokens=TOKENS, temperature=1.0, seed=7),
    Sampling(max_tokens=TOKENS, temperature=0.9, seed=8, top_p=0.9, repetition_penalty=1.2),
]


@pytest.fixture(scope="module")
def runner():
    runner = load(MODEL, max_model_len=64)
    yield runner
    runner.close()


@pytest.fixture(scope="module")
def prompts():
    encoded = AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids
    return encoded + encoded[:2]


@pytest.fixture(scope="module")
def alone(runner, prompts):
    return [answer.token_ids for answer in each_alone(runner, prompts, SAMPLINGS)]


def test_greedy_tokens_are_those_of_transformers(prompts, alone):
    reference = reference_model(MODEL)
    assert alone[:3] == [greedy(reference, prompt, TOKENS) for prompt in prompts[:3]]
    assert alone[3] != alone[0]
    assert alone[4] != alone[1]


@pytest.mark.parametrize("window", [1, 2, 3])
def test_a_crowd_changes_no_token(runner, prompts, alone, window):
    assert Driver(runner, window=window).tokens(prompts, SAMPLINGS) == alone


def test_tiny_chunks_change_no_token(runner, prompts, alone):
    assert Driver(runner, max_num_batched_tokens=5).tokens(prompts, SAMPLINGS) == alone


def test_preemption_changes_no_token(runner, prompts, alone):
    # The seeded requests arrive last and so are preempted first; then the greedy ones.
    for order in (slice(None), slice(None, None, -1)):
        answers = Driver(runner, num_blocks=14).generate(prompts[order], SAMPLINGS[order])
        assert [answer.token_ids for answer in answers] == alone[order]
        assert any(answer.preemptions and answer.token_ids for answer in answers[3:])


def test_a_cache_hit_changes_no_token(runner, prompts, alone):
    driver = Driver(runner)
    driver.generate(prompts[:2], Sampling(max_tokens=1))
    answers = driver.generate(prompts, SAMPLINGS)
    assert [answer.token_ids for answer in answers] == alone
    assert [answer.cached_tokens for answer in answers] == [(len(p) - 1) // 4 * 4 for p in prompts]
