import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_core.api.events import Content, Reasoning, ToolCall, join_events
from octavo_core.chat.reply.format import ReplyFormat
from octavo_core.chat.reply.known_formats import (
    GRANITE,
    HERMES,
    LLAMA3_JSON,
    MISTRAL,
    PLAIN_JSON,
    THINK,
)
from octavo_core.chat.reply.parser import MessageParser
from octavo_core.chat.reply.schema import ANY_VALUE

OPENED = "the prompt has opened the reasoning"

# Every character that could fool a scanner is inside a string here.
TRICKY = r'{"q": "a \"}\" </tool_call> \\", "in": [{"é": "😀"}]}'
CITY = '{"city": "Oslo"}'
FIND = f'{{"name": "find", "arguments": {TRICKY}}}'
WEATHER = f'{{"name": "weather", "arguments": {CITY}}}'
BOTH = [("find", TRICKY), ("weather", CITY)]
ONE = [("weather", CITY)]


def events_of(chunks, tools, think=None, **options):
    form = tools | ReplyFormat(reasoning=THINK if think else None)
    schemas = dict.fromkeys(("find", "weather"), ANY_VALUE)
    parser = MessageParser(form, schemas, is_thinking=think == OPENED, **options)
    return [
        event
        for number, chunk in enumerate(chunks, 1)
        for event in parser.feed(chunk, last=number == len(chunks))
    ]


def parse(chunks, tools, think=None):
    texts, calls = {Reasoning: "", Content: ""}, []
    for event in events_of(chunks, tools, think):
        if not isinstance(event, ToolCall):
            texts[type(event)] += event.text
            continue
        if event.name:
            calls.append((event.name, ""))
        assert event.index == len(calls) - 1
        assert bool(event.id) == bool(event.name)
        calls[-1] = (calls[-1][0], calls[-1][1] + event.arguments)
    return texts[Reasoning], texts[Content], calls


def in_order(chunks, tools, think=None, **options):
    joined = join_events(events_of(chunks, tools, think, **options))
    return [replace(each, id="") if isinstance(each, ToolCall) else each for each in joined]


def unchanged(tools, text):
    return tools, text, text, []


CASES = {
    "hermes": (HERMES, f"<tool_call>\n{WEATHER}\n</tool_call>", "", ONE),
    "hermes, two calls amid text": (
        HERMES,
        f"A < b.\n<tool_call>{FIND}</tool_call>\n<tool_call>{WEATHER}</tool_call> Done. ",
        "A < b.\nDone. ",
        BOTH,
    ),
    "hermes, a list": (HERMES, f"<tool_call>[{FIND}, {WEATHER}]</tool_call>", "", BOTH),
    "hermes, arguments first": (
        HERMES,
        f'<tool_call>{{"arguments": {CITY}, "name": "weather"}}</tool_call>',
        "",
        ONE,
    ),
    "hermes, arguments in a string": (
        HERMES,
        f'<tool_call>{{"name": "weather", "arguments": {json.dumps(CITY)}}}</tool_call>',
        "",
        ONE,
    ),
    "hermes, no arguments": (
        HERMES,
        '<tool_call>{"name": "a"}</tool_call><tool_call>{"name": "b", "arguments": null }',
        "",
        [("a", "{}"), ("b", "{}")],
    ),
    "hermes, a bracket left out": (
        HERMES,
        '<tool_call>{"name": "find", "arguments": {"a": [1}</tool_call>Hi',
        "Hi",
        [("find", '{"a": [1}')],
    ),
    "hermes, a good call after a bad one": (
        HERMES,
        f"<tool_call>oops<tool_call>{WEATHER}",
        "<tool_call>oops",
        ONE,
    ),
    "hermes, a good call straight after a broken object": (
        HERMES,
        f'<tool_call>{{"x"<tool_call>{WEATHER}',
        '<tool_call>{"x"',
        ONE,
    ),
    "hermes, near misses": unchanged(HERMES, " <tool_cal <<tool> <tool_call> no {} <tool_"),
    "hermes, no marker": unchanged(HERMES, WEATHER),
    "hermes, a name that is no text": unchanged(HERMES, r'<tool_call>{"name": "\ud800"}'),
    "llama": (LLAMA3_JSON, f'{{"name": "weather", "parameters": {CITY}}}', "", ONE),
    "llama, tagged": (LLAMA3_JSON, f"<|python_tag|>{FIND}; {WEATHER}", "", BOTH),
    "llama, with a type": (LLAMA3_JSON, '\n{"type": "function", ' + WEATHER[1:], "", ONE),
    "llama, other JSON": unchanged(LLAMA3_JSON, '{"name": "Ada", "parameters": {}}'),
    "llama, a tool's name in other JSON": unchanged(LLAMA3_JSON, '{"name": "find"}'),
    "llama, a call quoted in prose": unchanged(LLAMA3_JSON, f"Write {WEATHER}"),
    "mistral": (MISTRAL, f'[TOOL_CALLS] [{FIND[:-1]}, "id": "a1b2c3d4e"}}, {WEATHER}]', "", BOTH),
    "mistral, bare names": (
        MISTRAL,
        f"On it.[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{TRICKY}[TOOL_CALLS]weather[ARGS]{CITY}",
        "On it.",
        BOTH,
    ),
    "mistral, prose": unchanged(MISTRAL, "[TOOL] [TOOL_CALLS] is a marker"),
    "granite": (GRANITE, f"<|tool_call|>[{FIND},\n{WEATHER}]", "", BOTH),
    "granite, other tag": (GRANITE, f"<tool_call>[{WEATHER}]", "", ONE),
    "granite, untagged": (GRANITE, f"[{WEATHER}]", "", ONE),
    "granite, another list": unchanged(GRANITE, "[1, 2] <|tool_call|>[]"),
    "under a schema": (PLAIN_JSON, f"[{FIND}, {WEATHER}]", "", BOTH),
}


def cut(text, points):
    return [text[a:b] for a, b in itertools.pairwise([0, *points, len(text)])]


def chunkings(text):
    """In one piece, in two at every point, and in pieces of up to 12 at every phase."""
    yield [text]
    for point in range(len(text) + 1):
        yield cut(text, [point])
    for size in range(1, 13):
        for phase in range(size):
            yield cut(text, range(phase, len(text), size))


@pytest.mark.parametrize("case", CASES)
def test_reply_parses_the_same_in_every_chunking(case):
    tools, text, content, calls = CASES[case]
    for chunks in chunkings(text):
        assert parse(chunks, tools) == ("", content, calls), chunks


@pytest.mark.parametrize("case", CASES)
def test_reply_cut_off_anywhere_parses_the_same_streamed_and_unstreamed(case):
    tools, text, _, calls = CASES[case]
    for end in range(len(text)):
        unstreamed = parse([text[:end]], tools)
        assert parse([*text[:end], ""], tools) == unstreamed
        if not unstreamed[2]:
            assert unstreamed[1] == text[:end], "text that is no call must not be lost"
        assert len(unstreamed[2]) <= len(calls)
        for (name, arguments), (full_name, full_arguments) in zip(
            unstreamed[2], calls, strict=False
        ):
            assert name == full_name
            assert full_arguments.startswith(arguments)


def test_all_chunkings_of_a_marker_agree():
    head, tail = "a <tool_call> ", f"{WEATHER}</tool_call>"
    for count in range(len(head)):
        for points in itertools.combinations(range(1, len(head)), count):
            assert parse(cut(head + tail, points), HERMES) == ("", "a", ONE)


def test_arguments_and_content_stream_before_the_reply_ends():
    parser = MessageParser(HERMES, {})
    assert parser.feed("Let me see. <tool") == [Content("Let me see.")]
    [piece] = parser.feed('_call>{"name": "find", "arguments": {"q": "a')
    assert (piece.name, piece.arguments) == ("find", '{"q": "a')
    assert (piece.index, piece.complete) == (0, False)
    assert parser.feed('"}') == [ToolCall(0, "", "", '"}', complete=True)]


def test_events_keep_the_order_of_text_and_calls_within_a_chunk():
    text = f"<think>Hm.</think>A<tool_call>{FIND}</tool_call>B<tool_call>{WEATHER[:-4]}"
    first, cut_off = (
        ToolCall(0, "", "find", TRICKY, True),
        ToolCall(1, "", "weather", CITY[:-3], False),
    )
    expected = [Reasoning("Hm."), Content("A"), first, Content("\nB"), cut_off]
    for chunks in chunkings(text):
        assert in_order(chunks, HERMES, THINK) == expected, chunks
        assert in_order(chunks, HERMES, THINK, parallel=False) == expected[:-1], chunks


@pytest.mark.parametrize(
    ("think", "text", "expected"),
    [
        (THINK, "<think>\nHm, a < b.\n</think>\n\nYes.", ("Hm, a < b.", "Yes.", [])),
        (THINK, "\n<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        (THINK, " No <think>here</think>", ("", " No <think>here</think>", [])),
        (THINK, "<thin", ("", "<thin", [])),
        (THINK, "<think>cut off </thi", ("cut off </thi", "", [])),
        (OPENED, "Hm.</think>Yes </think>", ("Hm.", "Yes </think>", [])),
        (OPENED, "Never closed", ("Never closed", "", [])),
        (
            THINK,
            f"<think>Or <tool_call>{FIND}?</think>\n<tool_call>{WEATHER}</tool_call>",
            (f"Or <tool_call>{FIND}?", "", ONE),
        ),
    ],
)
def test_reasoning_comes_apart_from_content_in_every_chunking(think, text, expected):
    for chunks in chunkings(text):
        assert parse(chunks, HERMES, think) == expected, chunks


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>", "<think>", "</think>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *'{}[]",:;<\\ \nx1',
    *('{"name": "find"', '"name":', '"arguments":', ', "parameters": ', '"id": 7', "null"),
    *(CITY, WEATHER),
]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join),
    st.sampled_from([HERMES, LLAMA3_JSON, MISTRAL, GRANITE, PLAIN_JSON]),
    st.sampled_from([None, THINK, OPENED]),
    st.sets(st.integers(0, 200)),
)
def test_any_jumble_of_syntax_parses_the_same_in_any_chunking(text, tools, think, points):
    unstreamed = parse([text], tools, think)
    assert parse(cut(text, sorted(points)), tools, think) == unstreamed
    assert parse([*text, ""], tools, think) == unstreamed
    assert in_order([*text, ""], tools, think) == in_order([text], tools, think)
    if think is None and not unstreamed[2]:
        assert unstreamed[1] == text
