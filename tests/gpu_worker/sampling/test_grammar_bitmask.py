import json
import re
from dataclasses import replace

import jsonschema
import pytest

from octavo_core.api.sampling_params import SamplingParams
from octavo_core.protocol.request import End, Sampling
from octavo_core.structured.grammar import build_grammar
from octavo_core.text.tokenizer import Tokenizer
from tests.support.driving import Driver, each_alone, load

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 6}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}
REGEX = r"(ab ){4}[0-9]{6}-(x|yz){3}"
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"regex": REGEX},
    {"choice": ["a red kite", "a green finch"]},
    {"lark_grammar": 'start: "(" start ")" | word\nword[lazy]: /[a-c]{3}!/'},
]
PROMPTS = [[100 + index] * 5 for index in range(5)]


@pytest.fixture(scope="module")
def runner(worded_folder):
    return load(worded_folder, spec_model=str(worded_folder))


@pytest.fixture(scope="module")
def tokenizer(runner):
    return Tokenizer(runner.tokenizer_bundle)


@pytest.fixture(scope="module")
def samplings(runner, tokenizer):
    """One for each kind of grammar, and a free one."""
    model_spec = runner.spec.model
    free = Sampling(max_tokens=12, temperature=1.0, seed=5, stop_ids=frozenset(model_spec.eos_ids))
    grammars = [
        build_grammar(SamplingParams(**each), model_spec, tokenizer) for each in CONSTRAINTS
    ]
    return [*(replace(free, max_tokens=44, grammar=grammar) for grammar in grammars), free]


@pytest.fixture(scope="module")
def alone(runner, samplings):
    pairs = zip(PROMPTS, samplings, strict=True)
    return [Driver(runner, window=1, drafts=[0]).generate([p], s)[0] for p, s in pairs]


def test_a_random_model_keeps_to_each_kind_of_grammar(alone, tokenizer):
    assert [answer.end for answer in alone] == [End.STOP] * 4 + [End.LENGTH]
    document, matched, chosen, nested = (tokenizer.decode(a.token_ids[:-1]) for a in alone[:4])
    jsonschema.validate(json.loads(document), SCHEMA)
    assert re.fullmatch(REGEX, matched)
    assert chosen in CONSTRAINTS[2]["choice"]
    assert re.fullmatch(r"\(*[a-c]{3}!\)*", nested)
    assert nested.count("(") == nested.count(")")


@pytest.mark.parametrize(
    "options",
    [{"window": 3}, {"max_num_batched_tokens": 3}, {"num_blocks": 12, "window": 3}],
    ids=["one batch", "tiny chunks", "tight pool"],
)
def test_constrained_and_free_requests_share_a_batch(runner, samplings, alone, options):
    order = [4, 1, 0, 1, 2, 3]  # the free request first, and the long ones together
    driver = Driver(runner, drafts=[0], **options)
    answers = driver.generate([PROMPTS[i] for i in order], [samplings[i] for i in order])
    assert [answer.token_ids for answer in answers] == [alone[i].token_ids for i in order]
    assert any(answer.preemptions for answer in answers[1:]) == ("num_blocks" in options)


@pytest.mark.parametrize("trims", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_drafts_are_masked_as_the_tokens_before_them_demand(
    runner, tokenizer, samplings, monkeypatch, trims
):
    # The drafter is the model itself without the masks, so it is right where they change nothing.
    monkeypatch.setattr(runner.speculator, "trims", trims)
    digits = dict.fromkeys(tokenizer.encode("0123456789"), 9.0)
    biased = [replace(sampling, logit_bias=digits) for sampling in samplings[1:4]]
    plain = Driver(runner, drafts=[0]).tokens(PROMPTS[1:4], biased)
    answers = Driver(runner, window=3, drafts=[3, 2, 0]).generate(PROMPTS[1:4], biased)
    assert [answer.token_ids for answer in answers] == plain
    assert 0 < answers[0].accepted < answers[0].drafted


def test_a_resumed_request_replays_its_output(runner, samplings, alone):
    driver = Driver(runner, drafts=[0])
    answers = [
        driver.submit(prompt, sampling, output=whole.token_ids[: len(whole.token_ids) // 2])
        for prompt, sampling, whole in zip(PROMPTS, samplings, alone, strict=True)
    ]
    driver.finish()
    assert [answer.token_ids for answer in answers] == [whole.token_ids for whole in alone]


def test_a_broken_grammar_fails_its_own_request_alone(runner, samplings, alone):
    driver = Driver(runner, window=3, drafts=[0, 2])
    malformed = driver.submit(PROMPTS[0], replace(samplings[0], grammar="start: missing"))
    strayed = driver.submit(PROMPTS[1], samplings[1], output=[30_000])
    healthy = driver.submit(PROMPTS[2], samplings[2])
    driver.finish()
    for answer in (malformed, strayed):
        assert answer.end == End.FAILED
        assert answer.error.startswith("the grammar failed: ")
    assert healthy.token_ids == alone[2].token_ids


def test_a_failure_midway_does_not_carry_over_to_the_next_use_of_the_grammar(runner, samplings):
    # llguidance gives up on reaching a stop string, which it would have to take back.
    sampling = replace(samplings[0], grammar='start: "(" word ")"\nword[stop="!"]: /[a-c]{3}/')
    first, second = (Driver(runner, drafts=[0]).generate([[5]], sampling)[0] for _ in range(2))
    assert first.token_ids and first.end == End.FAILED
    assert (second.token_ids, second.end) == (first.token_ids, first.end)


def test_a_grammar_fails_on_a_model_without_a_tokenizer(tiny_runner):
    constrained = Sampling(max_tokens=3, grammar='start: "a"')
    failed, free = each_alone(tiny_runner, [[1], [1]], [constrained, Sampling(max_tokens=3)])
    assert (failed.end, free.end) == (End.FAILED, End.LENGTH)
    assert "grammar" in failed.error
