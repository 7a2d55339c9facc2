"""No part of a conversation is lost. Each template here has one habit of some real one."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from octavo_core.api.call import Chat
from octavo_core.chat.conversation import Rendered, render
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.text import template as template_module
from octavo_core.text.template import ChatTemplate

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
TEXT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"


def chatml(body=TEXT + CALLS, only="true", head=TOOLS):
    turns = "{% for m in messages %}{% if " + only + " %}<{{ m.role }}>" + body + "</>{% endif %}"
    return head + turns + "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"


def raising(condition):
    return "{% if " + condition + " %}{{ raise_exception('not so') }}{% endif %}"


def for_calls(body):
    return TEXT + "{% for c in m.tool_calls %} " + body + "{% endfor %}"


FAITHFUL = chatml()
HABITS = {
    "faithful": FAITHFUL,
    "reads only parts": chatml("{% for p in m.content %}{{ p.text }}{% endfor %}" + CALLS),
    "reads only the first part": chatml("{{ m.content[0].text }}" + CALLS),
    "knows four roles": chatml(only="m.role in ['system', 'user', 'assistant', 'tool']"),
    "has developer in its prose": chatml(only="m.role != 'developer'", head="developer " + TOOLS),
    "calls results observations": chatml(only="m.role in ['user', 'assistant', 'observation']"),
    "drops results": chatml(only="m.role in ['system', 'user', 'assistant']"),
    "drops a later system message": chatml(only="m.role != 'system' or loop.first"),
    "drops the system message": chatml(only="m.role != 'system'", head="{# tools #}"),
    "drops it after a result": chatml(only="m.role != 'system' or messages[-1].role == 'user'"),
    "refuses a system message": chatml(raising("m.role == 'system'") + TEXT + CALLS),
    "must alternate": chatml(raising("(m.role == 'user') != (loop.index0 is even)") + TEXT),
    "drops tools and calls": chatml(TEXT, head="{% if tools %}{% endif %}"),
    "shows only tools' names": chatml(
        head="{{ (tools or []) | map(attribute='function.name') | join(' ') }}"
    ),
    "needs descriptions": chatml(
        head="{% for t in tools or [] %}{{ t.function.description + '' }}{% endfor %}" + TOOLS
    ),
    "loops over absent tools": chatml(head="{% for t in tools %}{{ t | tojson }}{% endfor %}"),
    "shows only the first call": chatml(TEXT + "{{ (m.tool_calls or [])[:1] | tojson }}"),
    "drops text beside calls": chatml("{% if not m.tool_calls %}" + TEXT + "{% endif %}" + CALLS),
    "needs arguments as text": chatml(for_calls("{{ c.function.name + c.function.arguments }}")),
    "needs arguments as an object": chatml(
        for_calls("{{ c.function.name }}{{ c.function.arguments.items() | list }}")
    ),
    "needs short ids": chatml(for_calls(raising("c.id | length != 9")) + CALLS),
    "names a call by its id": chatml(for_calls("{{ c.id }} {{ c.function.arguments }}")),
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments):
    function = {"name": f"W_name{number}", "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


def result(number):
    return say("tool", f"W_result{number}", tool_call_id=f"call_{number}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


PARAMETERS = {"type": "object", "properties": {"W_key": {"type": "string"}}}
FUNCTION = {"name": "W_tool", "description": "W_description", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
SYSTEM, ASK, REPLY = say("system", "W_system"), say("user", "W_ask"), say("assistant", "W_reply")
TWO_CALLS = [call(1, {"a": "W_first"}), call(2, {"a": "W_second"})]
ROUND_TRIP = [SYSTEM, ASK, say("assistant", "W_plan", tool_calls=TWO_CALLS), result(1), result(2)]
CUT_OFF = say("assistant", None, tool_calls=[call(1, '{"a": "W_half a sen')])
REFUSAL_PART = {"type": "refusal", "refusal": "W_no"}
CHATS = {
    "question": Chat([ASK]),
    "talk": Chat([SYSTEM, ASK, REPLY, say("user", "W_more")]),
    "parts": Chat([say("system", parts("W_a", "W_b")), say("user", parts("W_c", "W_d"))]),
    "developer": Chat([say("developer", "W_rules"), ASK]),
    "odd roles": Chat([say("User", "W_a"), say("critic", "W_b"), say("function", "W_c", name="f")]),
    "system twice": Chat([SYSTEM, say("system", "W_too"), ASK, REPLY, say("system", "W_late")]),
    "assistant first": Chat([REPLY, ASK, say("user", "W_again")]),
    "round trip": Chat(ROUND_TRIP, [TOOL]),
    "round trip without tools": Chat([*ROUND_TRIP, say("user", "W_next")]),
    "bare tool": Chat([SYSTEM, ASK], [{"type": "function", "function": {"name": "W_bare"}}]),
    "cut-off call": Chat([ASK, CUT_OFF, result(1)], [TOOL]),
    "refusal": Chat([ASK, say("assistant", None, refusal="W_no"), say("user", "W_why")]),
    "refusal part": Chat([ASK, say("assistant", [REFUSAL_PART]), say("user", "W_why")]),
    "continued": Chat([SYSTEM, ASK, REPLY], continue_final_message=True),
}


def template_of(source, **named):
    return ChatTemplate({"default": source, **named}, {})


TEMPLATES = {habit: template_of(source) for habit, source in HABITS.items()}


def rendered(template, chat):
    return render(validate_chat(chat), template, json.dumps)


def prompt_of(source, *messages, **options):
    return rendered(template_of(source), Chat(messages, **options)).prompt


def words(value):
    return set(re.findall(r"W_[a-z]+\d?", str(value)))


@pytest.mark.parametrize("habit", HABITS)
def test_every_word_of_every_conversation_reaches_the_prompt(habit):
    for name, chat in CHATS.items():
        assert words(rendered(TEMPLATES[habit], chat).prompt) == words(chat), name


@pytest.mark.parametrize("habit", HABITS)
def test_prompt_is_that_of_transformers_wherever_that_loses_nothing(habit):
    for name in ("question", "talk", "round trip"):
        chat = CHATS[name]
        try:
            [theirs], _ = render_jinja_template(
                [chat.messages],
                tools=chat.tools or None,
                chat_template=HABITS[habit],
                add_generation_prompt=True,
            )
        except Exception:
            theirs = ""
        is_whole = words(theirs) == words(chat)
        assert is_whole or habit != "faithful", "transformers rendered nothing to compare with"
        assert (rendered(TEMPLATES[habit], chat).prompt == theirs) == is_whole, name


@pytest.mark.parametrize(
    ("source", "chat", "field"),
    [
        (chatml(only="loop.last"), CHATS["talk"], "messages[0]"),
        (chatml(only="m.role != 'assistant'"), CHATS["talk"], "messages[2]"),
        (
            chatml("{{ m.content[:40] }}"),
            Chat([ASK, REPLY, say("user", "so " * 99)]),
            "messages[2]",
        ),
        (FAITHFUL + "{# documents #}", Chat([ASK], documents=[{"text": "W_text"}]), "documents"),
    ],
)
def test_what_no_rewriting_can_show_is_refused_by_name(source, chat, field):
    with pytest.raises(InvalidRequest, match="leave it out") as caught:
        rendered(template_of(source), chat)
    assert caught.value.field == field


def test_lost_message_is_not_mistaken_for_the_same_words_elsewhere():
    source = chatml(only="m.role != 'critic'", head="Be brief. ")
    assert "critic: brief" in prompt_of(source, ASK, say("critic", "brief"))
    assert prompt_of(source, ASK, say("critic", "W_ask")).count("W_ask") == 2


OWN_NOTATION = chatml(
    head="{% for t in tools or [] %}{{ t.function.name }} ({{ t.function.description }}) takes"
    "{% for k, p in t.function.parameters.properties.items() if k != 'takes' %}"
    " {{ k }}: {{ p.description }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("properties", "is_hidden"),
    [
        ({"W_a": {"description": "W_b"}, "user": {"type": "string"}}, False),
        ({"W_a": {"$ref": "#/$defs/inner"}}, True),
        ({"W_a": {"items": {"properties": {"W_b": {}}}}}, True),
        ({"W_a": {"enum": ["W_b", 1]}}, True),
        ({"takes": {"type": "string"}}, True),
    ],
)
def test_parameters_that_a_template_hides_are_added_to_the_description(properties, is_hidden):
    definitions = {"$defs": {"inner": PARAMETERS}} if "$ref" in str(properties) else {}
    schema = {"properties": properties, **definitions}
    other = {"function": {"name": "W_other", "description": "W_its", "parameters": schema}}
    prompt = prompt_of(OWN_NOTATION, ASK, tools=[TOOL, other])
    assert words(prompt) == words([ASK, TOOL, other])
    assert (json.dumps(schema) in prompt) == is_hidden
    assert "W_tool (W_description)" in prompt


def test_template_may_edit_a_message():
    body = "{{ m.content.split('</think>')[-1].replace('/no_think', '') | upper }}"
    messages = say("system", "/no_think"), say("user", "a"), say("assistant", "so</think>b"), ASK
    expected = "<system></><user>A</><assistant>B</><user>W_ASK</><assistant>"
    assert prompt_of(chatml(body), *messages) == expected


def test_templates_refusal_is_passed_on_if_no_rewriting_avoids_it():
    with pytest.raises(InvalidRequest, match="not so"):
        prompt_of(raising("mood == 'bad'") + FAITHFUL, *ROUND_TRIP, template_kwargs={"mood": "bad"})


def test_developer_stays_so_only_for_a_template_that_knows_the_role():
    knows = chatml("{% if m.role == 'developer' %}Rules: {% endif %}" + TEXT)
    assert prompt_of(knows, say("developer", "a")).startswith("<developer>Rules: a")
    only_first = knows.replace("{% if true %}", "{% if m.role != 'system' or loop.first %}")
    assert prompt_of(only_first, say("developer", "a")).startswith("<developer>Rules: a")
    assert prompt_of(FAITHFUL, say("developer", "a")).startswith("<system>a")


def test_result_takes_the_role_that_the_template_has_for_it():
    prompt = rendered(TEMPLATES["calls results observations"], CHATS["round trip"]).prompt
    assert "<observation>W_result1</><observation>W_result2" in prompt


def test_calls_that_are_split_keep_their_own_results():
    swapped = Chat([*ROUND_TRIP[:3], result(2), result(1)], [TOOL])
    prompt = rendered(TEMPLATES["shows only the first call"], swapped).prompt
    order = ["W_first", "W_result1", "W_second", "W_result2"]
    assert sorted(order, key=prompt.index) == order


def test_ids_hold_the_name_for_a_template_that_shows_nothing_else():
    source = chatml(for_calls("{{ c.id }} {{ c.function.arguments }}") + "{{ m.tool_call_id }}")
    ids = re.findall(r"functions\.\w+:\d", prompt_of(source, *ROUND_TRIP, tools=[TOOL]))
    assert ids == ["functions.W_name1:0", "functions.W_name2:1"] * 2


def test_each_named_template_has_a_dialect_of_its_own():
    template = template_of(HABITS["must alternate"], tool_use="For tools: " + FAITHFUL)
    with_tools = rendered(template, Chat(ROUND_TRIP, [TOOL])).prompt
    assert with_tools == prompt_of("For tools: " + FAITHFUL, *ROUND_TRIP, tools=[TOOL])
    last_step = rendered(template, Chat(ROUND_TRIP, [TOOL], tool_choice="none")).prompt
    assert last_step.startswith("<user>")
    assert words(last_step) == words(ROUND_TRIP)


@pytest.mark.parametrize("read_as", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    "message",
    [
        *(say("assistant", "4", **{key: "so"}) for key in ("reasoning_content", "thinking")),
        say("assistant", "4", reasoning="so"),
        say("assistant", [{"type": "thinking", "thinking": "so", "signature": "x"}, *parts("4")]),
        say("assistant", [{"type": "thinking", "thinking": parts("s", "o")}, *parts("4")]),
    ],
)
def test_reasoning_in_any_form_reaches_a_template_under_any_name(message, read_as):
    assert "<assistant>so|4<" in prompt_of(chatml("{{ m." + read_as + " }}|" + TEXT), ASK, message)


ONLY_TWO_LEVELS = raising("reasoning_effort | default('low') not in ['low', 'high']")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ 'off' if enable_thinking is false else 'on' }}", ["off", "on", "on"]),
        ("{{ 'on' if thinking else 'off' }}", ["off", "on", "on"]),
        ("{{ reasoning_effort }}", ["low", "medium", "high"]),
        (ONLY_TWO_LEVELS + "{{ reasoning_effort }}", ["low", "high", "high"]),
        ("{{ 'off' if reasoning_effort == 'low' else 'on' }}", ["off", "on", "on"]),
    ],
)
def test_reasoning_effort_sets_whatever_the_template_reads(ending, expected):
    template = template_of(FAITHFUL + ending)
    chats = [Chat([ASK], reasoning_effort=each) for each in ("none", "medium", "xhigh")]
    found = [rendered(template, chat) for chat in chats]
    assert found == [Rendered(f"<user>W_ask</><assistant>{each}") for each in expected]


def test_reasoning_effort_that_changes_nothing_is_named():
    template = template_of(FAITHFUL + "{# enable_thinking, reasoning_effort #}")
    _, ignored, _ = rendered(template, Chat([ASK], reasoning_effort="medium"))
    assert ignored == ("reasoning_effort",)


@pytest.mark.parametrize("habit", [each for each in HABITS if each != "drops it after a result"])
def test_chat_is_rendered_once_after_the_first(habit, monkeypatch):
    chats = [CHATS[name] for name in ("question", "talk", "round trip", "cut-off call")]
    for chat in chats:
        rendered(TEMPLATES[habit], chat)
    runs, run = [], template_module._run
    monkeypatch.setattr(template_module, "_run", lambda *given: runs.append(1) or run(*given))
    for chat in chats:
        rendered(TEMPLATES[habit], chat)
    assert len(runs) == len(chats)
