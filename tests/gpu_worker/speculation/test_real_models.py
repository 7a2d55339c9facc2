"""SmolLM2-360M-Instruct in float32, with SmolLM2-135M-Instruct or n-gram as its drafter."""

import pytest
from transformers import AutoTokenizer

from octavo_core.protocol.request import Sampling
from tests.support.driving import Driver, assert_same_answers, load

pytestmark = pytest.mark.slow

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS = [{"spec_method": "ngram"}, {"spec_model": "HuggingFaceTB/SmolLM2-135M-Instruct"}]
QUESTIONS = [
    "Replace Tom with Ann: Tom went to the market. Tom went to the park. Then Tom went home.",
    "Write two Python functions, one that adds two numbers and one that subtracts them.",
]
SAMPLINGS = [
    Sampling(max_tokens=40, logprobs=2),
    Sampling(max_tokens=40),
    Sampling(max_tokens=40, temperature=0.7, seed=1, logprobs=1),
    Sampling(max_tokens=40, temperature=1.0, seed=2, top_p=0.9, frequency_penalty=0.1),
]


@pytest.fixture(scope="module")
def prompts():
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"] * 2


@pytest.fixture(scope="module")
def plain(prompts):
    return Driver(load(TARGET)).generate(prompts, SAMPLINGS)


@pytest.mark.parametrize("drafter", DRAFTERS, ids=["ngram", "135M"])
def test_greedy_and_seeded_output_is_that_of_plain_decoding(prompts, plain, drafter):
    answers = Driver(load(TARGET, **drafter), drafts=[4, 2, 7]).generate(prompts, SAMPLINGS)
    assert_same_answers(answers, plain)
    for kind in (answers[:2], answers[2:]):
        assert 0 < sum(a.accepted for a in kind) < sum(a.drafted for a in kind)
