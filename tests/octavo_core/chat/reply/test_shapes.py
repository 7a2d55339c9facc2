"""Each shape of reply is worked out from its template, and what the template renders is read."""

import json
import random
import sys

import pytest

from octavo_core.api.events import ToolCall
from octavo_core.chat.reply.detect import reply_format_of
from octavo_core.chat.reply.known_formats import TOOL_CALL_FORMATS
from octavo_core.chat.reply.pattern import atoms
from octavo_core.chat.reply.writer import write_calls
from octavo_core.errors import InvalidRequest
from octavo_core.settings.parsers import AUTO_PARSERS, REASONING_PARSERS, TOOL_CALL_PARSERS, Parsers
from tests.support.reply_shapes import (
    SHAPES,
    fake_tokenizer,
    random_chunks,
    read,
    rendered_reply,
    reply_processor,
    template,
    tool,
)

PLACE = {"type": "object", "properties": {"town": {"type": "string"}, "at": {"$ref": "#/$defs/at"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/place"},
}
DEFINITIONS = {"place": PLACE, "at": {"type": "array", "items": {"type": "number"}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": DEFINITIONS}
TOOLS = [tool("get", SCHEMA), tool("get-all.v2", SCHEMA)]
PIECES = [*"ab <>&\"'\\\n\t{}[]:=é😀", "7", "true", "null", "</", "<b>", "\\n", "  "]
CALLS = [
    ("get", {"count": 3, "on": False, "text": "a <b>\n"}),
    ("get-all.v2", {"place": {"at": [1.5], "town": "Å"}, "tags": ["x", "7"]}),
]


def random_call(chance):
    def text():
        return "".join(chance.choices(PIECES, k=chance.randint(0, 6)))

    values = {
        "text": text(),
        "count": chance.randint(-(10**20), 10**20),
        "ratio": chance.choice([None, 0.25, -3, 1e-9]),
        "on": chance.random() < 0.5,
        "tags": [text() for _ in range(chance.randint(0, 2))],
        "place": {"town": text(), "at": [chance.random()]} if chance.random() < 0.8 else {},
    }
    keys = chance.sample(sorted(values), chance.randint(0, len(values)))
    return chance.choice(["get", "get-all.v2"]), {key: values[key] for key in keys}


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.mark.parametrize("special", [True, False])
def test_random_replies_come_back_whole_in_random_chunkings(shape, special):
    tokenizer = fake_tokenizer(SHAPES[shape], special)
    processor = reply_processor(tokenizer, TOOLS)
    for seed in range(40):
        chance = random.Random(seed)
        calls = [random_call(chance) for _ in range(chance.randint(0, 3))]
        reasoning = chance.choice(["", "Is 1 < 2?\n\nUse <use>."])
        content = chance.choice(["", "See [1] <a> to=x {b}"]) * (not calls or "bare" not in shape)
        text = rendered_reply(tokenizer, reasoning, content, calls)
        assert read(processor, random_chunks(text, seed)) == (reasoning, content, calls), text


def test_reply_cut_off_anywhere_loses_nothing_and_completes_no_partial_call(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    processor = reply_processor(tokenizer, TOOLS)
    text = rendered_reply(tokenizer, "Hm", "", CALLS)
    for end in range(len(text) + 1):
        _, content, calls = whole = read(processor, [text[:end]])
        assert read(processor, text[:end]) == whole
        for (name, got), (full_name, full) in zip(calls, CALLS, strict=False):
            assert name == full_name
            if got != full:  # what it has beyond the true arguments is a marker that was cut
                true = json.dumps(full, ensure_ascii=False)
                shared = max(n for n in range(len(got) + 1) if true.startswith(got[:n]))
                assert text[:end].endswith(got[shared:].replace(r"\n", "\n")), text[:end]
        for at, (name, _) in enumerate(CALLS):
            assert len(calls) > at or name in content or name not in text[:end]


def test_any_jumble_of_markers_is_read_the_same_in_any_chunking(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    processor = reply_processor(tokenizer, TOOLS)
    parts = atoms(rendered_reply(tokenizer, "Hm", "", CALLS))

    def events(chunks):
        parser, found = processor.new_parser(), []
        for number, chunk in enumerate(chunks, 1):
            for event in parser.feed(chunk, last=number == len(chunks)):
                if isinstance(event, ToolCall):
                    found += [event.name] * bool(event.name) + [*event.arguments]
                    found += ["complete"] * event.complete
                else:
                    found += [(type(event), char) for char in event.text]
        return found

    for seed in range(50):
        chance, jumble = random.Random(seed), list(parts)
        for _ in range(chance.randint(1, 6)):
            at = chance.randrange(len(jumble))
            jumble[at : at + chance.randint(0, 2)] = chance.choices(parts + PIECES, k=2)
        text = "".join(jumble)
        assert events(random_chunks(text, seed)) == events([text]), text


def test_text_that_is_no_call_is_content_to_the_last_character(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    text = 'Use <use>, <run or [get, {"name": "get"} to=functions.get <ns>\n '
    assert read(reply_processor(tokenizer, TOOLS), rendered_reply(tokenizer, "", text))[1:] == (
        text.rstrip() if shape == "json list" else text,
        [],
    )


def test_long_string_streams_before_its_call_ends(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    text = rendered_reply(tokenizer, calls=[("get", {"text": "abc def"})])
    [call] = reply_processor(tokenizer, TOOLS).new_parser().feed(text[: text.index("def")])
    assert (call.name, call.arguments, call.complete) == ("get", '{"text": "abc ', False)


@pytest.mark.parametrize("filler", [" ", "<", "<use>", "[", "'", '"x', "</p", "\\"])
def test_work_grows_in_step_with_the_reply(filler):
    """It counts the parser's own calls, and the characters that its reader copies."""

    def work(shape, size):
        tokenizer = fake_tokenizer(SHAPES[shape])
        text = rendered_reply(tokenizer, "?", "", [("get", {"text": "?"})]) + "?"
        parser, count = reply_processor(tokenizer, TOOLS).new_parser(), 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            for char in text.replace("?", filler * size):
                parser.feed(char)
                count += len(parser._reader._text)
        finally:
            sys.setprofile(None)
        return count

    for shape in ("bare json", "parameters", "bare python"):
        assert work(shape, 240) < 4.2 * work(shape, 60)


def test_arguments_get_the_types_of_their_schema():
    properties = {
        "id": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"type": ["string", "null"]},
        "level": {"enum": [1, 2]},
        "list": {"type": "array"},
        "wrong": {"type": "integer"},
    }
    written = {"id": "007", "n": "3.0", "maybe": "None", "level": "2", "list": "['a', True]"}
    written |= {"wrong": "many", "unlisted": "5"}
    typed = {"id": "007", "n": 3, "maybe": None, "level": 2, "list": ["a", True]}
    typed |= {"wrong": "many", "unlisted": 5}
    tokenizer = fake_tokenizer(SHAPES["parameters"])
    processor = reply_processor(tokenizer, [tool("f", {"properties": properties})])
    [(_, got)] = read(processor, [rendered_reply(tokenizer, calls=[("f", written)])])[2]
    assert json.dumps(got) == json.dumps(typed)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"properties": {"x": {"anyOf": [{"$ref": "#/properties/x"}] * 9}}},
        {"properties": {"x": {"type": [{}], "enum": 3, "$ref": 1, "items": 2}}},
        {"properties": 7, "additionalProperties": []},
    ],
)
def test_senseless_schema_says_nothing_of_types(schema):
    tokenizer = fake_tokenizer(SHAPES["tree"])
    calls = [("f", {"x": [1]})]
    text = rendered_reply(tokenizer, calls=calls)
    assert read(reply_processor(tokenizer, [tool("f", schema)]), [text])[2] == calls


@pytest.mark.parametrize(("shape", "opening"), [("python", "<py>[get(a="), ("tree", "")])
def test_nesting_past_the_limit_is_an_unfinished_call(shape, opening):
    text = opening + "[" * 5000 if opening else '<ns><run fn="get">' + "<ns><a>" * 5000
    [(name, arguments)] = read(reply_processor(fake_tokenizer(SHAPES[shape]), TOOLS), [text])[2]
    assert (name, type(arguments)) == ("get", str)


def test_python_escapes_are_read():
    text = r"""<py>[get(text='\'\x41\u00e9\ud83d\ude00\U0001F600\n\d\ud800', tags=('a',))]</py>"""
    [(_, got)] = read(reply_processor(fake_tokenizer(SHAPES["python"]), TOOLS), text)[2]
    assert got == {"text": "'Aé😀😀\n\\d\\ud800", "tags": ["a"]}


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get <|constrain|>json",
        " to=functions.get<|channel|>commentary",
    ],
)
def test_channels_are_read_as_the_model_writes_them_and_not_only_as_its_template_does(header):
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
        f'<|message|>On it.<|end|><|start|>assistant{header}<|message|>{{"count": 1}}'
    )
    processor = reply_processor(fake_tokenizer(SHAPES["channels"]), TOOLS)
    assert read(processor, text) == ("Hm.", "On it.", [("get", {"count": 1})])


def test_calls_that_octavo_writes_are_the_templates_own(shape):
    tokenizer = fake_tokenizer(SHAPES[shape])
    written = write_calls(reply_format_of(tokenizer, (), AUTO_PARSERS).calls[0], CALLS[:1])
    assert written.lower() in rendered_reply(tokenizer, calls=CALLS[:1]).lower()


@pytest.mark.parametrize(
    "calls",
    [
        "<use>{{ c.name }} {{ c.arguments.values() | join(' ') }}</use>",
        "<use>{{ c.name }}{% for k, v in c.arguments.items() %}<k>{{ k }}</k><v>{{ v | e }}</v>"
        "{% endfor %}</use>",
        "<use>{{ c.arguments | tojson }} {{ c.name }}</use>",
    ],
)
def test_format_that_is_not_parsed_back_is_refused_unless_a_call_is_forced(calls):
    tokenizer = fake_tokenizer(template(calls))
    with pytest.raises(InvalidRequest, match=r'^tool_choice: "auto" needs a format'):
        reply_processor(tokenizer, TOOLS)
    forced = reply_processor(tokenizer, TOOLS, tool_choice="required")
    assert read(forced, '[{"name": "get", "arguments": {}}]')[2] == [("get", {})]


def test_markers_in_a_templates_prose_do_not_mislead():
    source = "{# <think> [TOOL_CALLS] #}Never write <tool_call>. " + SHAPES["sections"]
    tokenizer = fake_tokenizer(source)
    hermes = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
    text = rendered_reply(tokenizer, "", hermes, CALLS)
    assert read(reply_processor(tokenizer, TOOLS), [text]) == ("", hermes, CALLS)


def test_template_that_shows_a_name_only_in_the_calls_id_is_read():
    tokenizer = fake_tokenizer(template("<one>{{ call.id }}<sep>{{ c.arguments | tojson }}</one>"))
    text = '<one>functions.get:12<sep>{"count": 1}</one>'
    assert read(reply_processor(tokenizer, TOOLS), text)[2] == [("get", {"count": 1})]


def test_name_that_the_format_cannot_hold_is_refused():
    with pytest.raises(InvalidRequest, match=r"^tools\[0\].name: "):
        reply_processor(fake_tokenizer(SHAPES["parameters"]), [tool("a>b", SCHEMA)])


def test_each_of_vllms_names_still_reads_the_models_own_format():
    tokenizer = fake_tokenizer(SHAPES["sections"])
    text = rendered_reply(tokenizer, "Hm", "", CALLS)
    named = [Parsers(tool_call=name) for name in TOOL_CALL_PARSERS]
    for parsers in named + [Parsers(reasoning=name) for name in REASONING_PARSERS]:
        assert read(reply_processor(tokenizer, TOOLS, parsers=parsers), [text]) == ("Hm", "", CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<tool_call><function=get><parameter=count>\n3\n</parameter></function>"),
        ("glm47", "<tool_call>get<arg_key>count</arg_key><arg_value>3</arg_value></tool_call>"),
        ("pythonic", "[get(count='3')]"),
        ("gemma4", "<|tool_call>call:get{count:3}<tool_call|>"),
        ("openai", '<|channel|>commentary to=functions.get<|message|>{"count": 3}'),
    ],
)
def test_named_format_is_read_whatever_the_template_shows(name, text):
    assert TOOL_CALL_FORMATS.keys() <= set(TOOL_CALL_PARSERS)
    processor = reply_processor(fake_tokenizer(template("")), TOOLS, parsers=Parsers(name))
    assert read(processor, text) == ("", "", [("get", {"count": 3})])


@pytest.mark.parametrize(
    ("prose", "tokens", "text"),
    [
        ("Use <tool_call>. ", (), '<tool_call>{"name": "get", "arguments": {}}</tool_call>'),
        ("Use <tool_call><function=f><parameter=p>. ", (), "<tool_call><function=get></function>"),
        ("", ("<|tool_call_start|>",), "<|tool_call_start|>[get()]<|tool_call_end|>"),
    ],
)
def test_template_that_renders_no_call_is_judged_by_its_prompt_or_tokens(prose, tokens, text):
    tokenizer = fake_tokenizer(prose + template(""), False, tokens)
    assert read(reply_processor(tokenizer, TOOLS), text) == ("", "", [("get", {})])
