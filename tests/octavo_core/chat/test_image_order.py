"""No image is lost or shifted. Each template here has one habit of some real one."""

import re
from copy import copy

import pytest

from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate
from tests.support.fake_images import PLACEHOLDER, TOKEN_ID, fake_image
from tests.support.image_prompts import CONTENT, prepared, request_of, say, vision_tokenizer

IMAGES = "{% for p in m.content if p.type == 'image' %}" + PLACEHOLDER + "{% endfor %}"
TEXTS = CONTENT.replace(PLACEHOLDER, "")
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"


def chatml(body=CONTENT + CALLS, messages="messages"):
    return "{% for m in " + messages + " %}<{{ m.role }}>" + body + "</>{% endfor %}<assistant>"


def either(condition, then, otherwise=CONTENT):
    return "{% if " + condition + " %}" + then + "{% else %}" + otherwise + "{% endif %}" + CALLS


def raising(condition):
    return either(condition, "{{ raise_exception('not so') }}")


HABITS = {
    "faithful": chatml(),
    "must alternate": chatml(raising("(m.role == 'user') != (loop.index0 is even)")),
    "refuses a system message": chatml(raising("m.role == 'system'")),
    "refuses a system's image": chatml(raising("m.role == 'system' and m.content is not string")),
    "drops a system's image": chatml(either("m.role == 'system'", TEXTS)),
    "drops a result's image": chatml(either("m.role == 'tool'", TEXTS)),
    "prints a result as it is": chatml(either("m.role == 'tool'", "{{ m.content }}")),
    "needs a result as a string": chatml(either("m.role == 'tool'", "{{ m.content + '' }}")),
    "knows three roles": chatml(either("m.role not in ['system', 'user', 'assistant']", "")),
    "drops calls": chatml(CONTENT),
    "shows one call": chatml(CONTENT + "{{ (m.tool_calls or [])[:1] | tojson }}"),
    "drops text beside calls": chatml(either("m.tool_calls", "")),
    "puts the system last": chatml(messages="messages | rejectattr('role', 'eq', 'system')")
    + chatml(messages="messages | selectattr('role', 'eq', 'system')"),
}
A, B, C, D = [fake_image(b"W_%c" % name, (n, 2)) for n, name in enumerate(b"abcd", 1)]
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks."}}
CALLING = {"tool_calls": [{"id": n, "function": {"name": "look"}} for n in ("one", "two")]}
RESULTS = [say("tool", "W_r", B, tool_call_id="two"), say("tool", C, "W_s", tool_call_id="one")]
CHATS = {
    "image alone": Chat([say("user", A)]),
    "several": Chat([say("user", "W_p", A, B, "W_q", "W_r", C)]),
    "the same twice": Chat([say("user", A, "W_p", B), say("assistant", "W_q"), say("user", A)]),
    "users in a row": Chat([say("user", A), say("user", "W_p"), say("user", B, "W_q")]),
    "system": Chat([say("system", "W_p", A), say("user", B, "W_q")]),
    "system of an image": Chat([say("system", A), say("system", "W_p"), say("user", "W_q", B)]),
    "odd roles": Chat([say("developer", A, "W_p"), say("critic", "W_q", B), say("user", C)]),
    "results": Chat([say("user", A), say("assistant", "W_p", **CALLING), *RESULTS], [TOOL]),
    "image beside calls": Chat([say("user", "W_p"), say("assistant", D, **CALLING), *RESULTS]),
    "continued": Chat(
        [say("user", "W_p"), say("assistant", "W_q", A)], continue_final_message=True
    ),
}


def tokenizer_of(source, **named):
    tokenizer = copy(vision_tokenizer())
    tokenizer.template = ChatTemplate({"default": source, **named}, {})
    return tokenizer


TOKENIZERS = {habit: tokenizer_of(source) for habit, source in HABITS.items()}


def read(chat, tokenizer):
    """The prompt as a model reads it, with what each image holds in the image's place."""
    request = request_of(chat, tokenizer)
    files = {file.digest: file.data for file in request.image_files}
    text, at = "", 0
    for span in request.images:
        text += tokenizer.decode(request.prompt[at : span.start].tolist())
        text += f"[{files[span.digest][-3:].decode()}]"
        at = span.end
    return (text + tokenizer.decode(request.prompt[at:].tolist())).replace("<file_sep>", "")


def words(text):
    return re.findall("W_[a-z]", text)


@pytest.mark.parametrize("habit", HABITS)
def test_each_message_keeps_its_images_and_words_in_order(habit):
    for name, chat in CHATS.items():
        if (habit, name) == ("puts the system last", "continued"):
            continue
        shown = words(read(chat, TOKENIZERS[habit]))
        given = [
            words(read(Chat([m | {"role": "user"}]), vision_tokenizer())) for m in chat.messages
        ]
        assert sorted(shown) == sorted(word for each in given for word in each), name
        for message, own in zip(chat.messages, given, strict=True):
            if message["role"] != "tool":  # whose images may follow the last result
                assert "".join(own) in "".join(shown), name


def test_images_follow_their_messages_wherever_a_template_puts_them():
    chat = Chat([say("system", A, "W_p"), say("user", "W_q", B)])
    assert words(read(chat, TOKENIZERS["puts the system last"])) == ["W_q", "W_b", "W_a", "W_p"]


def test_template_may_write_a_messages_images_before_its_text():
    chat = Chat([say("user", "W_p", A, "W_q", B), say("user", "W_r", C)])
    expected = "<user>[W_a][W_b]W_pW_q</><user>[W_c]W_r</><assistant>"
    assert read(chat, tokenizer_of(chatml(IMAGES + TEXTS))) == expected


def test_results_keep_their_own_form_when_their_images_cannot():
    shown = read(CHATS["results"], TOKENIZERS["drops a result's image"])
    assert shown.endswith("<tool>W_r</><tool>W_s</><user>[W_b][W_c]</><assistant>")


ONLY_THE_FIRST = TEXTS + "{{ '" + PLACEHOLDER + "' if 'image' in m.content | string }}"


@pytest.mark.parametrize(
    ("body", "field", "fault"),
    [
        ("{{ m.content }}", "messages[0].content[0]", "leave it out"),
        ("{{ m.content + '' }}", "messages[0].content[0]", "leave it out"),
        (either("m.role == 'assistant'", TEXTS), "messages[1].content[1]", "leave it out"),
        (ONLY_THE_FIRST, "messages[2].content[1]", "leave it out"),
        (CONTENT + CONTENT, "messages[0].content[0]", "repeat it"),
        (either("loop.last", CONTENT + IMAGES), "messages[2].content[0]", "repeat it"),
        # The number of placeholders is right, and each would take its neighbour's image.
        (
            either(
                "loop.first", TEXTS, CONTENT + "{% if loop.index == 2 %}" + IMAGES + "{% endif %}"
            ),
            "messages[0].content[0]",
            "leave it out",
        ),
    ],
)
def test_template_that_drops_or_repeats_an_image_is_refused(body, field, fault):
    chat = Chat([say("user", A, "W_p"), say("assistant", "W_q", B), say("user", C, D)])
    with pytest.raises(InvalidRequest, match=f"{fault}.*--chat-template") as caught:
        prepared(chat, tokenizer_of(chatml(body)))
    assert caught.value.field == field


@pytest.mark.parametrize(
    "chat",
    [
        Chat([say("user", f"What is {PLACEHOLDER}?", A)]),
        Chat([say("user", A, f"{PLACEHOLDER}")]),
        Chat([say("user", f"What is {PLACEHOLDER}?")]),
        Chat([say("user", A)], [{"function": {"name": "look", "description": PLACEHOLDER}}]),
    ],
)
def test_text_that_spells_the_placeholder_stays_text(chat):
    made = prepared(chat)
    embeddings = sum(span.num_embeddings for span in made.requests[0].images)
    assert (made.prompt == TOKEN_ID).sum() == embeddings
    assert read(chat, vision_tokenizer()).count(PLACEHOLDER) == 1
    assert made.prompt_text.isascii()


def test_two_parts_cannot_spell_the_placeholder_between_them():
    request = request_of(Chat([say("user", PLACEHOLDER[:4], PLACEHOLDER[4:], A)]))
    assert (request.prompt == TOKEN_ID).sum() == request.images[0].num_embeddings


def test_processors_template_is_for_chats_with_images_only():
    tokenizer = tokenizer_of("TEXT " + chatml("{{ m.content }}"), processor=chatml())
    assert read(Chat([say("user", "W_p")]), tokenizer) == "TEXT <user>W_p</><assistant>"
    assert read(Chat([say("user", "W_p", A)]), tokenizer) == "<user>W_p[W_a]</><assistant>"
