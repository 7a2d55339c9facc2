"""Drawn tool calls and reasoning in every format, and replies and formats that are damaged."""

import re
from dataclasses import replace
from functools import cache
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from octavo_core.api.events import ToolCall, join_events
from octavo_core.chat.reply.known_formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from octavo_core.chat.reply.parser import MessageParser
from octavo_core.chat.reply.pattern import atoms
from octavo_core.chat.reply.response_template import UnsupportedTemplate, from_response_template
from octavo_core.chat.reply.schema import ANY_VALUE
from octavo_core.chat.reply.writer import write_calls
from octavo_core.settings.parsers import Parsers
from tests.octavo_core.chat.reply.response_templates import FIELDS, response_template
from tests.support.damage import cases, edited, refused_only_with
from tests.support.reply_shapes import (
    EOS,
    SHAPES,
    fake_tokenizer,
    read,
    rendered_reply,
    reply_processor,
    template,
    tool,
)

SIGNS = [
    *"ab <>&\"'\\\n\t{}[]():=,é😀",
    "7",
    "true",
    "None",
    "</",
    "\\n",
    "\\u",
    "\\ud83d",
    "1e999",
]
# No format without escapes can hold its own markers, or what ends one argument and opens the next.
TEXTS = st.lists(st.sampled_from(SIGNS) | st.characters(codec="utf-8"), max_size=6).map("".join)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
PROPERTIES = {
    "text": (_TEXT, TEXTS),
    "count": ({"type": "integer"}, st.integers()),
    "ratio": ({"anyOf": [_NUMBER, {"type": "null"}]}, st.none() | FLOATS),
    "on": ({"type": "boolean"}, st.booleans()),
    "tags": ({"type": "array", "items": _TEXT}, st.lists(TEXTS, max_size=2)),
    "place": (
        {
            "type": "object",
            "properties": {"town": _TEXT, "at": {"type": "array", "items": _NUMBER}},
        },
        st.fixed_dictionaries({}, optional={"town": TEXTS, "at": st.lists(FLOATS, max_size=2)}),
    ),
}
SCHEMA = {"type": "object", "properties": {key: each[0] for key, each in PROPERTIES.items()}}
NAMES = ["get", "get-all.v2"]
TOOLS = [tool(name, SCHEMA) for name in NAMES]
ARGUMENTS = st.fixed_dictionaries({}, optional={key: each[1] for key, each in PROPERTIES.items()})
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), max_size=3)
PROSE = st.just("") | TEXTS.map("See {}.".format)
CUTS = st.lists(st.integers(0, 300), max_size=12)
SAMPLE = [("get", {"count": 3, "text": "a", "place": {"at": [1.5]}}), ("get", {"tags": ["x"]})]


def chunks_of(text, cuts):
    return [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]


@cache
def shaped(shape, special=True):
    tokenizer = fake_tokenizer(SHAPES[shape], special)
    return tokenizer, reply_processor(tokenizer, TOOLS)


@cache
def named(tool_call, reasoning):
    tokenizer = fake_tokenizer(template("", text="{{ m.content }}"))
    return reply_processor(tokenizer, TOOLS, parsers=Parsers(tool_call, reasoning))


def named_reply(tool_call, reasoning, thought, calls):
    form, syntax = REASONING_FORMATS[reasoning], TOOL_CALL_FORMATS[tool_call].calls[0]
    calls = calls[: None if syntax.next else 1]
    thinking = f"{form.openings[0]}{thought}{form.closings[0]}" if thought else ""
    return thinking + write_calls(syntax, calls), calls


NAMED = st.tuples(
    st.sampled_from(list(TOOL_CALL_FORMATS)), st.sampled_from(list(REASONING_FORMATS))
)


@cases(0.5)
@given(st.sampled_from(list(SHAPES)), st.booleans(), PROSE, PROSE, CALLS, CUTS)
def test_what_a_template_renders_is_read_back(shape, special, thought, content, calls, cuts):
    tokenizer, processor = shaped(shape, special)
    content *= not (calls and "bare" in shape)
    text = rendered_reply(tokenizer, thought, content, calls)
    assert read(processor, chunks_of(text, cuts)) == (thought, content, calls), text


@cases(0.3)
@given(NAMED, PROSE, CALLS.filter(bool), CUTS)
def test_what_is_written_in_a_named_format_is_read_back(names, thought, calls, cuts):
    text, calls = named_reply(*names, thought, calls)
    assert read(named(*names), chunks_of(text, cuts)) == (thought, "", calls), text


@st.composite
def jumbles(draw, text):
    parts = atoms(text)
    pieces = st.lists(st.sampled_from(parts) | st.sampled_from(SIGNS), max_size=3)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(parts)))
        parts = [*parts[:at], *draw(pieces), *parts[at + draw(st.integers(0, 2)) :]]
    return "".join(parts)


def events(parser, chunks):
    found = [event for chunk in chunks for event in parser.feed(chunk)]
    joined = join_events([*found, *parser.feed("", last=True)])
    return [replace(each, id="") if isinstance(each, ToolCall) else each for each in joined]


@cases(0.5)
@given(st.sampled_from(list(SHAPES)) | NAMED, CUTS, st.data())
def test_a_jumbled_reply_is_read_the_same_in_any_chunking(form, cuts, data):
    if form in SHAPES:
        tokenizer, processor = shaped(form)
        sound = rendered_reply(tokenizer, "Hm", "", SAMPLE)
    else:
        processor, (sound, _) = named(*form), named_reply(*form, "Hm", SAMPLE)
    text = data.draw(jumbles(sound))
    with refused_only_with():
        whole = events(processor.new_parser(), [text])
        assert events(processor.new_parser(), chunks_of(text, cuts)) == whole, text
        assert events(processor.new_parser(), text) == whole, text


REGEXES = [r"(a|b)?" * 40, "(?P<name>", r"(?P<name>\w+)", r"\s*", r"\w+", "|", "()", "[" * 300, " "]
TEMPLATES = [response_template(shape) for shape in FIELDS]


@cases(1)
@given(edited(*TEMPLATES, words=REGEXES), st.sampled_from(list(FIELDS)))
def test_a_damaged_response_template_gives_a_format_that_reads_or_none(described, shape):
    text = rendered_reply(shaped(shape)[0], "Hm", "So", SAMPLE)
    with refused_only_with(UnsupportedTemplate):
        form = from_response_template(described, re.compile(EOS))
        events(MessageParser(form, {"get": ANY_VALUE}), [text])
