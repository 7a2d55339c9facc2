"""Reasoning stays out of the content, whatever its markers and wherever it begins."""

from dataclasses import replace

import pytest

from octavo_core.api.call import Chat, GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.input_processor import prepare
from octavo_core.settings.parsers import Parsers
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from octavo_core.text.detokenizer import Detokenizer
from tests.support import grammar_walk
from tests.support.fake_engine import fake_spec
from tests.support.reply_shapes import (
    QUESTION,
    SHAPES,
    fake_tokenizer,
    read,
    reply_processor,
    template,
)


def plain(**parts):
    return template("", **{"text": "{{ m.content }}", **parts})


PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[MUSE]' ~ p.thinking ~ '[/MUSE]' if p.thinking else p.text }}{% endfor %}{% endif %}"
)
BESIDE_CALLS = "{% if m.tool_calls and m.reasoning %}<c>idea\n{{ m.reasoning }}\n</c>{% endif %}"
# name: (template, its other special tokens, a reply that reasons "Maybe 5." and answers "4")
MODELS = {
    "rendered": (SHAPES["json"], (), "<hm>\nMaybe 5.\n</hm>\n\n4"),
    "after a line break": (SHAPES["keys and values"], (), "\n<hm>Maybe 5.</hm>4"),
    "opened by the prompt": (SHAPES["json list"], (), "Maybe 5.</hm><say>4</say>"),
    "channels": (
        SHAPES["channels"],
        (),
        "<|channel|>analysis<|message|>Maybe 5.<|end|><|start|>assistant"
        "<|channel|>final<|message|>4",
    ),
    "rendered from parts": (plain(text=PARTS), ("[MUSE]", "[/MUSE]"), "[MUSE]Maybe 5.[/MUSE]4"),
    "rendered only beside calls": (
        template("<use>{{ c | tojson }}</use>", text=BESIDE_CALLS + "{{ m.content }}"),
        (),
        "<c>idea\nMaybe 5.\n</c>4",
    ),
    "only in the prompt": (plain(prompt="<thought>\n"), (), "Maybe 5.</thought>\n4"),
    "only in the vocabulary": (plain(), ("[THINK]", "[/THINK]"), "[THINK]Maybe 5.[/THINK]4"),
    "cut from earlier turns": (
        plain(text="{{ m.content.split('</think>')[-1] }}"),
        (),
        "<think>Maybe 5.</think>4",
    ),
    "described in the prompt": (
        "{% if thinking and not tools %}Use <think></think>, then <response></response>."
        + "{% endif %}"
        + plain(),
        (),
        "<think>Maybe 5.</think><response>4</response>",
    ),
}


def prepared_for(tokenizer, prompt, **params):
    spec = replace(fake_spec(vocab_size=tokenizer.vocab_size).model, eos_ids=tokenizer.eos_ids)
    return prepare(GenerateInput(prompt=prompt, params=SamplingParams(**params)), spec, tokenizer)


def admits(prepared, text):
    tokenizer = prepared.tokenizer
    vocabulary = grammar_tokenizer(tokenizer, tokenizer.vocab_size, tokenizer.eos_ids)
    matcher = new_matcher(vocabulary, prepared.requests[0].sampling.grammar)
    return grammar_walk.admits(matcher, tokenizer, text)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_reasoning_comes_apart_from_the_answer_though_special_tokens_are_skipped(model, special):
    source, tokens, text = MODELS[model]
    tokenizer = fake_tokenizer(source, special, tokens)
    prepared = prepared_for(tokenizer, Chat(QUESTION))
    chunks = map(Detokenizer(tokenizer, prepared.skipped_ids).feed, zip(tokenizer.encode(text)))
    assert read(prepared, chunks) == ("Maybe 5.", "4", [])


@pytest.mark.parametrize("model", MODELS)
def test_structured_output_binds_the_answer_and_leaves_the_reasoning_free(model):
    source, tokens, text = MODELS[model]
    text = text.replace("<response>4</response>", "4")
    prepared = prepared_for(fake_tokenizer(source, True, tokens), Chat(QUESTION), choice=["4"])
    assert admits(prepared, text)
    assert admits(prepared, text.replace("Maybe 5.", ""))
    assert not admits(prepared, text.replace("4", "5"))
    assert admits(prepared, "4") == (not text.startswith("Maybe"))


def test_grammar_of_a_plain_prompt_waits_for_reasoning_that_the_prompt_opened():
    tokenizer = fake_tokenizer(SHAPES["json"])
    assert admits(prepared_for(tokenizer, "Well?<hm>\n", choice=["4"]), "Maybe 5.</hm>4")
    assert not admits(prepared_for(tokenizer, "Well?", choice=["4"]), "<hm>Maybe 5.</hm>4")


@pytest.mark.parametrize(
    ("source", "begun", "text", "expected"),
    [
        (SHAPES["json"], "<hm>\nMaybe", " 5.</hm>4", (" 5.", "4")),
        (SHAPES["json"], "<hm>Maybe.</hm>It is", " 4, </hm>", ("", " 4, </hm>")),
        (SHAPES["json"], "The tag <hm> is", " odd.", ("", " odd.")),
        (plain(), "<think>\nMaybe", " 5.</think>4", (" 5.", "4")),
    ],
)
def test_continued_message_goes_on_where_it_stands(source, begun, text, expected):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    tokenizer = fake_tokenizer(source, False)
    processor = reply_processor(tokenizer, messages=messages, continue_final_message=True)
    got = read(processor, text)[:2] if processor.new_parser else ("", text)
    assert got == expected


def test_marker_that_a_user_quotes_opens_nothing():
    messages = [{"role": "user", "content": "What is <hm>"}]
    processor = reply_processor(fake_tokenizer(SHAPES["json"]), messages=messages)
    assert read(processor, "A tag.") == ("", "A tag.", [])


def test_special_token_opens_reasoning_even_in_the_middle_of_the_answer():
    text = "It is<hm>Maybe 5.</hm>4"
    assert read(reply_processor(fake_tokenizer(SHAPES["json"])), text)[0] == "Maybe 5."
    assert read(reply_processor(fake_tokenizer(SHAPES["json"], False)), text)[1] == text


def test_structured_answer_may_spell_a_marker():
    processor = reply_processor(fake_tokenizer(SHAPES["json"]), is_structured=True)
    assert read(processor, '<hm>Hm.</hm>["<hm>", "</hm>"]') == ("Hm.", '["<hm>", "</hm>"]', [])


def test_answer_tags_are_content_where_no_reasoning_came_first():
    tokenizer = fake_tokenizer(MODELS["described in the prompt"][0], False)
    text = "<response>4</response>"
    assert read(reply_processor(tokenizer), text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_r1", "<think>Maybe 5.</think>4"),
        ("granite", "Here is my thought process: Maybe 5. Here is my response: 4"),
    ],
)
def test_flag_names_the_markers_of_a_model_whose_files_show_none(name, text):
    tokenizer = fake_tokenizer(plain())
    assert reply_processor(tokenizer).new_parser is None
    processor = reply_processor(tokenizer, parsers=Parsers(reasoning=name))
    assert read(processor, text) == ("Maybe 5.", "4", [])
