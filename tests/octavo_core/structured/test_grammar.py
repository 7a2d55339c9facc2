"""Grammars as a worker's matcher reads them. tests/octavo/test_structured.py samples under them."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
from tokenizers import AddedToken

from octavo_core.api import limits
from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest
from octavo_core.structured import sandbox
from octavo_core.structured.grammar import grammar_tokenizer, lark_literal, new_matcher
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.fake_engine import EOS, smollm_bundle
from tests.support.texts import MODEL_SPEC, sampling_of, smollm, smollm_with, write_sentencepiece

WIDE = replace(MODEL_SPEC, vocab_size=49_216)  # with room for added tokens, and padding after them
ASK = [{"role": "user", "content": "hi"}]
TAGS = ["<think>", "</think>"]
THINKING_TEMPLATE = "{{ messages[0].content }}{{ ending | default('<think>') }}"


def acceptor(*arguments, tokenizer=None, model_spec=MODEL_SPEC, **options):
    """A function that tells whether a text, or a list of ids, is a complete reply."""
    tokenizer = tokenizer or smollm()
    grammar = sampling_of(*arguments, tokenizer=tokenizer, model_spec=model_spec, **options).grammar
    tokens = grammar_tokenizer(tokenizer, model_spec.vocab_size, model_spec.eos_ids)

    def accepts(reply):
        ids = tokenizer.encode(reply, False) if isinstance(reply, str) else reply
        matcher = new_matcher(tokens, grammar)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return accepts


def refusal(**options):
    with pytest.raises(InvalidRequest) as caught:
        sampling_of(**options)
    return caught.value


ODD = ['a"\\\n\x00\x7f', "é\u2028🙂", ""]
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"json_schema": {"type": "object"}}, ["{}", '{"a": [1, null]}'], ["[]", "{} ", "{"]),
        ({"json_schema": '{"enum": ["é", 2]}'}, ['"é"', "2"], ["3"]),
        ({"json_schema": INT64}, ["-5", str(2**53 - 1)], [str(2**63)]),
        ({"json_schema": {"uniqueItems": False, "items": {"const": 1}}}, ["[1, 1]"], ["[2]"]),
        ({"regex": r"\d+/[a-c]"}, ["12/b"], ["12/", "x12/b", "٣/a"]),
        ({"choice": ["yes", "yes!", "a.b", *ODD]}, ["yes", "yes!", *ODD], ["ye", "axb"]),
        ({"lark_grammar": 'start: "(" start ")" | "x"'}, ["((x))"], ["((x)"]),
        ({"lark_grammar": 'start: "[stop=" w\nw[suffix="!"]: /a+/'}, ["[stop=aa!"], ["[stop=a"]),
        ({"lark_grammar": 'start: <filename> "x"'}, ["<filename>x"], ["x"]),
    ],
)
def test_grammar_allows_what_it_describes_and_no_more(options, good, bad):
    accepts = acceptor(**options)
    assert [text for text in good + bad if accepts(text)] == good


def test_whitespace_in_json_is_bounded():
    accepts = acceptor(json_schema={"type": "object"})
    value = {"a": [1, {"b": 2}]}
    for layout in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert accepts(json.dumps(value, **layout))
    for blanks in ("  ", "\n\n", "\n" + " " * 33):
        assert not accepts('{"a":' + blanks + "1}")


def test_dates_and_times_are_real_ones():
    def is_real(text):
        with suppress(ValueError):
            return bool(datetime.fromisoformat(text))
        return False

    years = ["0000", "0004", "1900", "2000", "2023", "2024", "2100", "2400"]
    days = [f"{year}-{day}" for year in years for day in ("02-28", "02-29", "04-31", "12-31")]
    moments = [f"{day}T23:59:{second}Z" for day in days for second in (59, 60)]
    for name, texts in (("date", days), ("date-time", moments)):
        accepts = acceptor(json_schema={"type": "string", "format": name})
        assert [text for text in texts if accepts(f'"{text}"')] == list(filter(is_real, texts))
    accepts = acceptor(json_schema={"type": "string", "format": "time"})
    assert (accepts('"10:00:59Z"'), accepts('"10:00:60Z"')) == (True, False)


def test_known_key_cannot_come_again_in_another_spelling():
    accepts = acceptor(json_schema={"properties": {"a/": {"type": "integer"}}})
    assert accepts(r'{"a/": 1, "b": "x\n\"é"}')
    assert not accepts(r'{"a/": 1, "\u0061/": "x"}')
    assert not accepts(r'{"a/": 1, "a\/": "x"}')


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[]", "an object"),
        ("json_schema", {"type": "strin"}, "type is not valid"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", {"items": {"uniqueItems": True}}, "items.uniqueItems"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "$ref leads to no part"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", {"title": "a" * limits.MAX_GRAMMAR_CHARS}, "limit"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a\\", "backslash"),
        ("regex", r"[^\s\S]", "no text can match"),
        ("choice", [], "at least one"),
        ("choice", "ab", "a list"),
        ("lark_grammar", 'start: word "."\nword[capture, stop="!"]: /[a-c]+/', "suffix="),
        ("lark_grammar", "start[temperature=0.5]: /[a-c]+/", "temperature="),
        ("regex", "🙂" * 200_000, str(limits.MAX_GRAMMAR_BYTES)),
        ("lark_grammar", "start: missing", "missing"),
        ("lark_grammar", "start: <absent>", "unknown special token"),
        ("lark_grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "not"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_grammar_is_refused_with_its_cause(field, value, cause):
    error = refusal(**{field: value})
    assert error.field == field
    assert cause in error.reason
    assert len(error.reason) <= 300


def test_large_grammar_may_not_be_copied_for_many_choices():
    large = {"enum": [f"{i:0100}" for i in range(1000)]}
    assert sampling_of(json_schema=large, n=8).grammar
    assert "with this n" in refusal(json_schema=large, n=128).reason


def test_grammar_that_is_slow_to_compile_is_cut_off():
    patterns = {f"^a{i}.*b{i}x$": {"type": "integer"} for i in range(8000)}
    assert "seconds" in refusal(json_schema={"patternProperties": patterns}).reason


def test_grammar_that_overflows_the_compilers_stack_harms_nothing():
    chain = "".join(f'r{i}: r{i + 1} "a"\n' for i in range(20_000))
    assert "too complex" in refusal(lark_grammar=f'start: r0\n{chain}r20000: "b"').reason
    assert acceptor(regex="still")("still")


def test_grammar_is_tried_only_once(monkeypatch):
    first = sampling_of(regex="again").grammar
    monkeypatch.setattr(sandbox.subprocess, "run", None)
    assert sampling_of(regex="again").grammar == first


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 1}, {"choice": ["a"]}])
def test_combination_that_cannot_be_honoured_names_both_fields(options):
    error = refusal(regex="a", **options)
    assert (error.field, "regex" in error.reason) == (*options, True)


def test_complete_grammar_allows_every_eos_and_nothing_else():
    tokens = grammar_tokenizer(smollm(), WIDE.vocab_size, (0,))
    matcher = new_matcher(tokens, sampling_of(choice=["yes"]).grammar)
    assert matcher.consume_tokens(smollm().encode("yes"))
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
    assert len(allowed) == WIDE.vocab_size
    assert np.flatnonzero(allowed).tolist() == [0, EOS]


def test_tokenizer_may_have_more_tokens_than_the_model():
    assert acceptor(regex="a+", tokenizer=smollm_with(special=["<image>"]))("aa")


def forced_text(tokenizer, **options):
    """What a model writes that always takes the last token that the mask allows."""
    model_spec = replace(MODEL_SPEC, vocab_size=tokenizer.vocab_size)
    grammar = sampling_of([1], tokenizer=tokenizer, model_spec=model_spec, **options).grammar
    matcher, ids = (
        new_matcher(grammar_tokenizer(tokenizer, tokenizer.vocab_size, (EOS,)), grammar),
        [],
    )
    while not matcher.is_accepting():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        assert not matcher.is_error(), matcher.get_error()
        ids.append(int(allowed[-1]))
        matcher.consume_token(ids[-1])
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def changed(bundle, **parts):
    header, _, definition = bundle.partition(b"\n")
    return Tokenizer(header + b"\n" + json.dumps(json.loads(definition) | parts).encode())


def test_fixed_text_is_written_exactly_whatever_the_tokenizer_would_do_to_it():
    added = [AddedToken("<think>"), AddedToken("[GAP]", lstrip=True, rstrip=True)]
    definition = smollm_with(added=added, special=["[INST]"]).definition()
    normalizers = [{"type": "NFC"}, {"type": "Lowercase"}]
    tokenizer = changed(
        smollm_bundle().partition(b"\n")[0] + b"\n" + definition.encode(),
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True},
    )
    for text in ("<think>", "See <filename>, [INST] and [GAP] 10 k\u2126 \u095b"):
        assert forced_text(tokenizer, choice=[text]) == text


def test_decoder_may_be_metaspace_alone_and_an_unknown_one_is_refused(tmp_path):
    bundle = bundle_tokenizer(write_sentencepiece(tmp_path))
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    assert forced_text(changed(bundle, decoder=metaspace), choice=["the world"]) == "the world"
    word_piece = changed(bundle, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    assert "another kind" in refusal(prompt=[1], tokenizer=word_piece, regex="a").reason


def test_sentencepiece_tokens_are_read_with_their_spaces_and_bytes(tmp_path):
    tokenizer = Tokenizer(bundle_tokenizer(write_sentencepiece(tmp_path)))
    model_spec = replace(MODEL_SPEC, vocab_size=tokenizer.vocab_size)
    accepts = acceptor(choice=[" hello 日"], tokenizer=tokenizer, model_spec=model_spec)
    assert accepts("hello 日")  # this tokenizer puts a space first
    assert not accepts("hello")


@pytest.fixture(scope="module", params=["added", "special", "spelled"])
def reasoner(request):
    """Reasoning models have the tags as ordinary added tokens, as special ones, or as text."""
    tokens = {} if request.param == "spelled" else {request.param: TAGS}
    return smollm_with(template=THINKING_TEMPLATE, **tokens)


@pytest.mark.parametrize(
    ("ending", "good", "bad"),
    [
        ("", ["<think>\nso {\n</think>\n\n{}", "{}"], ["so</think>{}", "<think>{}"]),
        ("<think>\n", ["so\n</think>\n\n{}", "</think>{}"], ["{}", "a</think>b</think>{}"]),
        ("<think>\n\n</think>\n\n", ["{}"], ["<think>so</think>{}"]),
    ],
)
def test_grammar_starts_after_the_reasoning(reasoner, ending, good, bad):
    chat = Chat(ASK, template_kwargs={"ending": ending})
    accepts = acceptor(chat, tokenizer=reasoner, model_spec=WIDE, json_schema={"type": "object"})
    assert [text for text in good + bad if accepts(text)] == good


def test_closing_tag_cannot_be_spelled_out_inside_the_reasoning(reasoner):
    accepts = acceptor("<think>", tokenizer=reasoner, model_spec=WIDE, choice=["yes"])
    assert accepts("so</think>yes")
    assert not accepts(smollm().encode("so</think>no") + reasoner.encode("</think>yes"))


def test_model_that_does_not_reason_gets_no_room_to():
    assert not acceptor(Chat(ASK), choice=["yes"])("<think></think>yes")


def test_markers_of_every_kind_can_be_written_into_a_lark_grammar():
    tokenizer = smollm_with(added=["<tool_call>", "[PLAIN]"], special=["[TOOL_CALLS]"])
    markers = ["<tool_call>", "[PLAIN]", "[TOOL_CALLS]", '<"text">']
    lark = "start: " + " ".join(lark_literal(marker, tokenizer) for marker in markers)
    assert acceptor(tokenizer=tokenizer, model_spec=WIDE, lark_grammar=lark)("".join(markers))
