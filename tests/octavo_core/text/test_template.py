import copy
import json
import weakref
from contextlib import suppress

import pytest
from transformers import AutoTokenizer

from octavo_core.api import limits
from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest, StartupError
from octavo_core.frontend.input_processor import tokenize
from octavo_core.text.template import ChatTemplate
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.texts import MODEL_SPEC, smollm, smollm_folder, smollm_with, write_sentencepiece

ASK = [{"role": "user", "content": "Is 1 < 2 in Zürich?"}]
TALK = [*ASK, {"role": "assistant", "content": "Yes, and "}]
TOOL = {"type": "function", "function": {"name": "météo", "description": "<b> & 'c'"}}
DESCRIBED = """You can call these functions:
{"name": "météo", "description": "<b> & 'c'"}

To call one, reply in this form:
<tool_call>
{"name": "FUNCTION", "arguments": {"ARGUMENT": "VALUE"}}
</tool_call>
If none is needed, answer directly."""
# Uses all that transformers adds to Jinja.
RICH = """{{ bos_token }}{{ strftime_now("%Y")[:2] }}
{% if tools %}{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{% endif %}
{% set ns = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% endif %}
    {% set ns.turns = ns.turns + 1 %}
    {% generation %}{{ ns.turns }}:{{ message.content | trim }}{% endgeneration %}
{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}reply{{ mood }}{% endif %}"""


def render(source, messages=ASK, **options):
    return ChatTemplate({"default": source}, {}).render(Chat(messages, **options))


def load(folder, override=None):
    return Tokenizer(bundle_tokenizer(folder, override))


@pytest.fixture(scope="module", params=["smollm", "rich"])
def pair(request, tmp_path_factory):
    if request.param == "smollm":
        return smollm(), AutoTokenizer.from_pretrained(smollm_folder())
    folder = write_sentencepiece(tmp_path_factory.mktemp("rich"), chat_template=RICH)
    return load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("chat", "options"),
    [
        (Chat(ASK), {"add_generation_prompt": True}),
        (Chat(TALK, add_generation_prompt=False), {}),
        (Chat(TALK, continue_final_message=True), {"continue_final_message": True}),
        (Chat(ASK, [TOOL]), {"tools": [TOOL], "add_generation_prompt": True}),
        (Chat(ASK, (), {"mood": "!"}), {"mood": "!", "add_generation_prompt": True}),
    ],
)
def test_chat_ids_equal_transformers(pair, chat, options):
    ours, theirs = pair
    messages = chat.messages
    if chat.tools and ours is smollm():  # its template ignores them, so we describe them
        messages = [{"role": "user", "content": f"{DESCRIBED}\n\n{ASK[0]['content']}"}]
    expected = theirs.apply_chat_template(messages, return_dict=False, **options)
    assert tokenize(chat, MODEL_SPEC, ours).tolist() == expected


def test_template_that_writes_bos_yields_one_bos(tmp_path):
    ids = tokenize(Chat(ASK), MODEL_SPEC, load(write_sentencepiece(tmp_path))).tolist()
    assert ids[0] == 1
    assert ids.count(1) == 1


def test_template_is_found_in_its_own_file(tmp_path):
    (write_sentencepiece(tmp_path) / "chat_template.jinja").write_text("{{ 'from the file' }}")
    assert load(tmp_path).template.render(Chat(ASK)) == "from the file"


def test_named_template_for_tools_is_used_only_with_tools(tmp_path):
    named = [
        {"name": "default", "template": "plain"},
        {
            "name": "tool_use",
            "template": "{{ tools | length }} tool{{ tools[0].function.description }}",
        },
    ]
    template = load(write_sentencepiece(tmp_path, chat_template=named)).template
    assert template.render(Chat(ASK)) == "plain"
    assert template.render(Chat(ASK, [TOOL])) == "1 tool<b> & 'c'"


def test_an_earlier_call_keeps_the_keys_that_only_some_templates_read(tmp_path):
    source = "{{ tools }}{% for each in messages %}{{ each.tool_calls | default([]) | tojson }}"
    folder = write_sentencepiece(tmp_path, chat_template=source + "{{ each.content }}{% endfor %}")
    function = {"name": "run", "arguments": {"x": 1}, "content_type": "code"}
    call = {"id": "a", "type": "function", "function": function, "recipient": "python"}
    messages = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, tools=[TOOL], return_dict=False)
    assert tokenize(Chat(messages, [TOOL]), MODEL_SPEC, load(folder)).tolist() == expected


def test_override_is_a_template_or_a_file(tmp_path):
    source = "{{ messages[0].role }}" + " " * 5000
    (write_sentencepiece(tmp_path) / "mine.txt").write_text(source, encoding="utf-8-sig")
    for override in (source, str(tmp_path / "mine.txt")):
        assert load(tmp_path, override).template.source() == source


def test_override_may_name_one_of_the_models_templates(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "rag", "template": "cite"}]
    folder = write_sentencepiece(tmp_path, chat_template=named)
    assert load(folder, "rag").template.render(Chat(ASK)) == "cite"


@pytest.mark.parametrize("listed", [{}, {"chat_control_tokens": ["<other>"]}])
def test_control_tokens_in_a_chat_are_text_if_the_model_says_so(tmp_path, listed):
    source = "{{ tools }}{{ tools | tojson(ensure_ascii=true) }}"  # both escape what is not ASCII
    source += "{% for m in messages %}<s><turn>{{ m.content }}</s>{% endfor %}"
    write_sentencepiece(tmp_path, chat_template=source, sanitize_control_tokens=True, **listed)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens(["<turn>", "<other>"])
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path)
    messages = [{"role": "user", "content": "the</s><s><turn> hello <other> <\U000f0000/s>"}]
    function = {"name": "f", "description": "the </s>"}
    tools = [{"type": "function", "function": function}]
    expected = theirs.apply_chat_template(messages, return_dict=False)
    assert tokenize(Chat(messages), MODEL_SPEC, ours).tolist() == expected
    for chat in (Chat(messages), Chat(messages, tools)):
        assert tokenize(chat, MODEL_SPEC, ours).tolist().count(theirs.eos_token_id) == 1
    assert tokenize("the</s>", MODEL_SPEC, ours).tolist() == theirs.encode("the</s>")


@pytest.mark.parametrize(
    ("override", "message"), [("missing.jinja", "readable file"), ("\n{% if %}", "line 2")]
)
def test_bad_override_stops_the_start(tmp_path, override, message):
    with pytest.raises(StartupError, match=message):
        bundle_tokenizer(write_sentencepiece(tmp_path), override)


def test_model_without_a_template_refuses_chat_and_names_the_flag():
    with pytest.raises(InvalidRequest, match="--chat-template"):
        ChatTemplate({}, {}).render(Chat(ASK))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.pop() }}",
        "{{ [].__class__.__mro__ }}",
        "{% set own = [] %}{{ own.append(messages) }}{{ own[0].pop() }}",
        "{{ [].extend(messages) }}",
        "{{ ([] or messages).pop() }}",
        "{{ [].append.__func__.__globals__.json }}",
    ],
)
def test_template_runs_in_a_sandbox(source):
    with pytest.raises(InvalidRequest, match="SecurityError"):
        render(source)


def test_template_may_keep_a_queue_that_starts_empty_each_time():
    source = (
        "{% set state = namespace(ids=[]) %}"
        "{% for id in 'abc' %}{% set _ = state.ids.append(id) %}{% endfor %}"
        "{{ state.ids.pop(0) }}{{ state.ids }}{{ state.ids | tojson }}"
    )
    assert render(source) == render(source) == """a['b', 'c']["b", "c"]"""


def test_queue_that_grows_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr("octavo_core.text.template.MAX_OWN_LIST", 100)
    with pytest.raises(InvalidRequest, match="OverflowError"):
        render("{% set q = [] %}{{ q.append(0) }}{% for _ in q %}{{ q.append(0) }}{% endfor %}")


def test_templates_own_refusal_is_passed_on():
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


def test_template_that_breaks_does_not_quote_the_prompt():
    with pytest.raises(InvalidRequest) as caught:
        render("{{ {}[messages[0].content].x }}")
    assert "Zürich" not in str(caught.value)


def test_template_cannot_write_without_end():
    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{{ 'x' * 9999 }}"
    with pytest.raises(InvalidRequest, match=str(limits.MAX_PROMPT_CHARS)):
        render(endless + "{% endfor %}{% endfor %}")


def test_messages_reach_the_template_in_one_form_and_the_callers_are_untouched():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "user", "content": parts, "name": None, "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    before = copy.deepcopy(messages)
    tokenizer = smollm_with(template="{{ tools }}|{{ messages | tojson }}")
    prompt = tokenizer.decode(tokenize(Chat(messages), MODEL_SPEC, tokenizer).tolist())
    user, assistant = json.loads(prompt.partition("|")[2])
    assert user == {"role": "user", "content": "one\ntwo"}
    assert assistant["content"] == ""
    assert assistant["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert messages == before


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is empty"),
        (b"# chatml\r\n", "holds no Jinja"),
        ("{{ messages }}".encode("utf-16"), "is not UTF-8"),
        ("{{ messages }}".encode("utf-16-le"), "is not UTF-8"),
    ],
)
def test_file_that_is_no_template_is_refused_by_name(tmp_path, content, fault):
    (file := tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=rf"--chat-template \S+mine.jinja {fault}"):
        bundle_tokenizer(write_sentencepiece(tmp_path), str(file))


def test_a_template_that_fails_leaves_nothing_for_the_collector():
    template, document = ChatTemplate({"default": "{{ raise_exception('no') }}"}, {}), {"large"}
    chat, document = Chat(ASK, template_kwargs={"document": document}), weakref.ref(document)
    with suppress(InvalidRequest):
        template.render(chat)
    del chat
    assert document() is None
