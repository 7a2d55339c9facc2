import math
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields, replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_core.api import limits
from octavo_core.api.call import Chat
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.frontend.input_processor import detokenize, tokenize
from octavo_core.protocol import codec
from tests.support.fake_engine import smollm_bundle
from tests.support.texts import MODEL_SPEC, prepared, sampling_of, smollm, smollm_with

VOCAB = MODEL_SPEC.vocab_size
USER = {"role": "user", "content": "hi"}
FLOATS = ["temperature", "top_p", "min_p"]
FLOATS += ["presence_penalty", "frequency_penalty", "repetition_penalty"]
INTEGERS = ["max_tokens", "min_tokens", "top_k", "seed", "n", "logprobs", "prompt_logprobs"]
INTEGERS += ["priority", "truncate_prompt_tokens"]


def refusal(*arguments, **options):
    with pytest.raises(InvalidRequest) as caught:
        prepared(*arguments, **options)
    return caught.value


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    "prompt", ["", [], [VOCAB], [-1], [2**70], [1.0], [True], [[1]], ["a"], b"a", None, 5, {1, 2}]
)
def test_bad_prompt_is_refused(prompt):
    assert refusal(prompt).field == "prompt"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300, 10**400, "1", True, [1]])
def test_bad_float_is_refused_by_name(value):
    for field in FLOATS:
        assert refusal(**{field: value}).field == field
    assert refusal(logit_bias={1: value}).field == "logit_bias"


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 1.5, math.nan, "1", True])
def test_bad_integer_is_refused_by_name(value):
    for field in INTEGERS:
        assert refusal(**{field: value}).field == field
    assert refusal(seed=10**5000).field == "seed"  # too long even to print


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {VOCAB: 1}),
        ("logit_bias", {"5": 1}),
        ("logit_bias", [1]),
        ("stop_token_ids", [VOCAB]),
        ("stop_token_ids", 5),
        ("stop", ["a", ""]),
        ("stop", [1]),
        ("max_tokens", 0),
        ("min_tokens", MODEL_SPEC.max_model_len),
        ("n", 0),
        ("temperature", -0.1),
        ("top_p", 1.1),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("ignore_eos", "no"),
        ("skip_special_tokens", 0),
        ("truncate_prompt_tokens", 0),
    ],
)
def test_value_out_of_range_is_refused_by_name(field, value):
    assert refusal(**{field: value}).field == field


def test_lone_surrogate_is_refused_wherever_text_is_taken():
    bad = "private\ud800"
    errors = {
        name: refusal(**{name: bad})
        for name in ("prompt", "stop", "cache_salt", "request_id", "regex", "lark_grammar")
    }
    errors["choice"] = refusal(choice=[bad])
    errors["json_schema"] = refusal(json_schema='{"const": "private\\ud800"}')
    errors["messages[0]"] = refusal(Chat([{"role": "user", "content": bad}]))
    errors["tools[0]"] = refusal(Chat([USER], [{bad: 1}]))
    errors["template_kwargs"] = refusal(Chat([USER], (), {"a": [bad]}))
    for field, error in errors.items():
        assert error.field == field
        assert "surrogate" in error.reason
        assert "private" not in error.reason


@pytest.mark.parametrize(
    ("chat", "field"),
    [
        (Chat([]), "messages"),
        (Chat("hi"), "messages"),
        (Chat([USER, "hi"]), "messages[1]"),
        (Chat([{"content": "hi"}]), "messages[0].role"),
        (Chat([{"role": "user", "content": 5}]), "messages[0].content"),
        (Chat([{"role": "user", "content": [{"type": "video_url"}]}]), "messages[0].content"),
        (Chat([USER | {"extra": object()}]), "messages[0]"),
        (Chat([USER | {"reasoning": ["a"]}]), "messages[0].reasoning"),
        (Chat([USER | {"tool_calls": [5]}]), "messages[0].tool_calls[0]"),
        (Chat([USER], (), {"messages": []}), "template_kwargs"),
        (Chat([USER], (), {"a": math.nan}), "template_kwargs"),
    ],
)
def test_bad_chat_is_refused_by_name(chat, field):
    assert refusal(chat).field == field


def test_schema_is_refused_for_a_reply_whose_json_the_caller_has_begun():
    def continued(text):
        return Chat([USER, {"role": "assistant", "content": text}], continue_final_message=True)

    assert prepared(continued("As JSON: "), json_schema={}).requests[0].sampling.grammar
    for begun in ('{"cold":', "```json\n[[1], ", '"a'):
        assert refusal(continued(begun), json_schema={}).field == "continue_final_message"


def test_tools_reach_the_prompt_even_if_the_template_would_ignore_them():
    chat = Chat([USER], [{"type": "function", "function": {"name": "sundial"}}])
    for tokenizer in (smollm(), smollm_with(template="{{ tools | tojson }}{{ messages }}")):
        assert "sundial" in tokenizer.decode(prepared(chat, tokenizer=tokenizer).prompt.tolist())


@pytest.mark.parametrize(
    ("field", "limit", "options"),
    [
        ("n", limits.MAX_CHOICES, lambda n: {"n": n}),
        ("stop", limits.MAX_STOPS, lambda n: {"stop": ["a"] * n}),
        ("stop", limits.MAX_STOP_CHARS, lambda n: {"stop": ["a" * (n - 1), "b"]}),
        ("stop_token_ids", limits.MAX_STOP_IDS, lambda n: {"stop_token_ids": range(n)}),
        (
            "logit_bias",
            limits.MAX_LOGIT_BIASES,
            lambda n: {"logit_bias": dict.fromkeys(range(n), 1)},
        ),
        ("logprobs", limits.MAX_LOGPROBS, lambda n: {"logprobs": n}),
        ("prompt_logprobs", limits.MAX_LOGPROBS, lambda n: {"prompt_logprobs": n}),
        ("request_id", limits.MAX_LABEL_CHARS, lambda n: {"request_id": "a" * n}),
        ("cache_salt", limits.MAX_LABEL_CHARS, lambda n: {"cache_salt": "a" * n}),
        ("messages", limits.MAX_MESSAGES, lambda n: {"prompt": Chat([USER] * n)}),
        ("tools", limits.MAX_TOOLS, lambda n: {"prompt": Chat([USER], [{}] * n)}),
        ("tools[0]", limits.MAX_JSON_DEPTH, lambda n: {"prompt": Chat([USER], [nested(n)])}),
        (
            "tools[0]",
            limits.MAX_JSON_VALUES,
            lambda n: {"prompt": Chat([USER], [{"a": [0] * (n - 6)}])},
        ),
        ("choice", limits.MAX_GRAMMAR_OPTIONS, lambda n: {"choice": list(map(str, range(n)))}),
        (
            "lark_grammar",
            limits.MAX_GRAMMAR_CHARS,
            lambda n: {"lark_grammar": 'start: "a"'.ljust(n)},
        ),
    ],
)
def test_size_at_its_limit_is_served_and_one_more_is_refused(field, limit, options, terse):
    long = replace(MODEL_SPEC, max_model_len=4 * limits.MAX_MESSAGES)
    assert prepared(tokenizer=terse, model_spec=long, **options(limit))
    error = refusal(tokenizer=terse, **options(limit + 1))
    assert error.field == field
    assert str(limit) in error.reason


@pytest.fixture(scope="module")
def terse():
    tools = "{% for each in tools or [] %}{{ each.function }}{% endfor %}"
    return smollm_with(template=tools + "{{ messages | map(attribute='content') | join(' ') }}")


def test_huge_input_is_refused_without_tokenising_all_of_it(monkeypatch):
    seen, encode = [], smollm().encode
    monkeypatch.setattr(smollm(), "encode", lambda t, *a: seen.append(len(t)) or encode(t, *a))
    too_big = "a " * (limits.MAX_PROMPT_CHARS // 2 + 1)
    assert str(limits.MAX_PROMPT_CHARS) in refusal(too_big).reason
    assert str(limits.MAX_PROMPT_CHARS) in refusal(Chat([USER | {"content": too_big}])).reason
    assert str(limits.MAX_PROMPT_TOKENS) in refusal(range(10**12)).reason
    assert not seen
    assert isinstance(refusal(too_big[:-2]), ContextTooLong)
    assert sum(seen) <= len(too_big) // 20


def test_value_that_contains_itself_is_refused():
    message = dict(USER)
    message["again"] = message
    assert "nested" in refusal(Chat([message])).reason


def test_prompt_logprobs_are_bounded_but_allowed_on_a_long_prompt():
    model_spec, prompt = replace(MODEL_SPEC, max_model_len=131_072, block_size=256), [5] * 131_071
    assert prepared(prompt, model_spec=model_spec, prompt_logprobs=5)
    assert refusal(prompt, model_spec=model_spec, prompt_logprobs=5, n=2).field == "prompt_logprobs"


def test_request_that_fits_exactly_is_served_and_one_more_token_is_refused_with_both_numbers():
    assert sampling_of([5] * 200, max_tokens=56).max_tokens == 56
    assert sampling_of([5] * 255).max_tokens == 1
    for error, field, numbers in (
        (refusal([5] * 200, max_tokens=57), "max_tokens", ["200", "57", "256"]),
        (refusal([5] * 256), "prompt", ["256"]),
        (refusal([5] * 300, max_tokens=1), "prompt", ["300", "256"]),
    ):
        assert isinstance(error, ContextTooLong)
        assert error.field == field
        assert all(number in error.reason for number in numbers)


@pytest.mark.parametrize(("keep", "kept"), [(3, 3), (-1, 250)])
def test_truncation_keeps_the_end_of_the_prompt(keep, kept):
    [request] = prepared(range(1000), truncate_prompt_tokens=keep, max_tokens=6).requests
    assert request.prompt.tolist() == list(range(1000 - kept, 1000))


def test_request_outranks_the_models_defaults_which_outrank_ours():
    defaults = {"temperature": 0.6, "top_k": 20.0, "top_p": 0.9}
    model_spec = replace(MODEL_SPEC, sampling_defaults=defaults)
    ours, models = sampling_of([5] * 6), sampling_of([5] * 6, model_spec=model_spec)
    asked = sampling_of(model_spec=model_spec, temperature=0, top_k=0, max_tokens=200)
    assert (ours.temperature, ours.top_k, ours.top_p, ours.max_tokens) == (1, 0, 1, 250)
    assert (models.temperature, models.top_k, models.max_tokens) == (0.6, 20, 250)
    assert (asked.temperature, asked.top_k, asked.max_tokens) == (0, 0, 200)
    assert sampling_of(model_spec=model_spec, temperature=2).top_p == 0.9


def test_odd_default_of_a_model_does_not_refuse_every_request():
    model_spec = replace(
        MODEL_SPEC, sampling_defaults={"top_p": 1.5, "top_k": -7, "temperature": math.nan}
    )
    sampling = sampling_of(model_spec=model_spec)
    assert (sampling.top_p, sampling.top_k, sampling.temperature) == (1, 0, 1)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-12}, {"top_p": 0}])
def test_vanishing_temperature_or_top_p_is_greedy(options):
    assert sampling_of(**options).temperature == 0


@pytest.mark.parametrize("top_k", [-1, 0, VOCAB, 2**40])
def test_top_k_past_the_vocabulary_is_no_limit(top_k):
    assert sampling_of(top_k=top_k).top_k == 0


def test_every_call_gets_a_seed_that_json_can_carry_and_its_choices_share_it():
    seeds = {sampling_of().seed for _ in range(50)}
    assert len(seeds) == 50
    assert all(0 <= seed < 2**53 for seed in seeds)
    choices = [(r.sampling.seed, r.sampling.choice) for r in prepared(n=3, seed=0).requests]
    assert choices == [(0, 0), (0, 1), (0, 2)]


def test_salts_tenants_and_identities_share_no_block():
    apart = [
        {},
        {"cache_salt": "a"},
        {"tenant": "a"},
        {"model_spec": replace(MODEL_SPEC, identity="a")},
    ]
    hashes = [set(prepared(range(9), **options).requests[0].prompt_hashes) for options in apart]
    assert all(len(each) == 2 for each in hashes)
    assert all(one.isdisjoint(other) for one, other in combinations(hashes, 2))
    assert set(prepared(range(9), request_id="x").requests[0].prompt_hashes) == hashes[0]


def test_model_without_a_tokenizer_serves_ids_and_refuses_text_by_name():
    assert prepared([1, 2], tokenizer=None).requests[0].prompt.tolist() == [1, 2]
    for field, options in {
        "prompt": {"prompt": "hi"},
        "messages": {"prompt": Chat([USER])},
        "stop": {"prompt": [1], "stop": "a"},
        "regex": {"prompt": [1], "regex": "a"},
    }.items():
        error = refusal(tokenizer=None, **options)
        assert (error.field, "no tokenizer" in error.reason) == (field, True)


def test_numpy_values_are_as_good_as_pythons():
    [request] = prepared(np.arange(3), max_tokens=np.int64(4), top_p=np.float32(0.5)).requests
    assert (request.prompt.tolist(), request.sampling.top_p) == ([0, 1, 2], 0.5)
    assert type(request.sampling.max_tokens) is int


def test_tokenize_has_no_context_limit_and_detokenize_undoes_it():
    ids = tokenize("é " * 1000, MODEL_SPEC, smollm())
    assert len(ids) > MODEL_SPEC.max_model_len
    assert detokenize(ids, MODEL_SPEC, smollm()) == "é " * 1000
    with pytest.raises(InvalidRequest, match="tokens"):
        detokenize([VOCAB], MODEL_SPEC, smollm())


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 3),
    st.integers(),
    st.floats(0, 1),
    st.floats(),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=2),
)
keys = st.sampled_from(["role", "content", "tool_calls", "function", "arguments", "text"]) | scalars
anything = st.recursive(
    scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(keys, x, max_size=3), max_leaves=6
)
GRAMMARS = {"json_schema", "regex", "choice", "lark_grammar"}
names = [field.name for field in fields(SamplingParams) if field.name not in GRAMMARS]
names += ["priority", "cache_salt", "request_id", "add_special_tokens", "truncate_prompt_tokens"]
messages = st.lists(st.dictionaries(keys, anything, max_size=2).map(USER.__or__), max_size=2)


@settings(max_examples=400)
@given(
    st.just("hi") | anything | st.builds(Chat, messages | anything),
    st.dictionaries(st.sampled_from(names), scalars | anything, max_size=2),
)
def test_any_python_value_is_refused_or_survives_the_way_to_a_scheduler(prompt, options):
    requests = ()
    with suppress(InvalidRequest):
        requests = prepared(prompt, **options).requests
    if requests:
        arrived = codec.decode_submission(codec.encode_submission("replica", requests))
        assert [each.sampling for each in arrived] == [each.sampling for each in requests]
        assert (
            0 < len(arrived[0].prompt) + arrived[0].sampling.max_tokens <= MODEL_SPEC.max_model_len
        )


WORST = """
import resource, sys
from octavo_core.api import limits
from octavo_core.api.call import GenerateInput, Chat
from octavo_core.errors import InvalidRequest
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.input_processor import prepare
from octavo_core.protocol.replica import ModelSpec
from octavo_core.text.tokenizer import Tokenizer

tokenizer, most = Tokenizer(sys.stdin.buffer.read()), limits.MAX_PROMPT_CHARS
model_spec = ModelSpec(name="", identity="", vocab_size=49152, max_model_len=32768, block_size=16)
doubling = [0]
for _ in range(60):
    doubling = [doubling, doubling]
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for prompt, options in [
    ("7" * most, {}),
    ("𓀀" * most, {}),
    (range(10**12), {}),
    (Chat([{"role": "user", "content": "a" * most}] * limits.MAX_MESSAGES), {}),
    (Chat([{"role": "user", "extra": doubling}]), {}),
    ("a", {"stop": ["a" * most] * limits.MAX_STOPS}),
    ("a", {"choice": ["a" * limits.MAX_GRAMMAR_CHARS] * limits.MAX_GRAMMAR_OPTIONS}),
    ("a", {"json_schema": "[" * limits.MAX_GRAMMAR_CHARS}),
    ("a", {"lark_grammar": "a[" + ", " * (limits.MAX_GRAMMAR_CHARS // 3)}),
]:
    try:
        given = GenerateInput(prompt=prompt, params=SamplingParams(**options))
        prepare(given, model_spec, tokenizer)
    except InvalidRequest as error:
        print(error.field)
"""


def test_worst_inputs_are_refused_under_a_cap_on_memory_and_processor_time():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WORST]
    said = subprocess.check_output(command, input=smollm_bundle(), env=environment).decode()
    prompts, messages = ["prompt"] * 3, ["messages[0]"] * 2
    assert said.split() == [*prompts, *messages, "stop", "choice", "json_schema", "lark_grammar"]
