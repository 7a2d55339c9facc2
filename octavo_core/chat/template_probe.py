"""The dialect that a chat template needs, found by rendering small conversations through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat.coverage import trace
from octavo_core.chat.dialect import Dialect
from octavo_core.chat.hidden_parameters import with_hidden_parameters_described
from octavo_core.chat.messages import Conversation, Tool
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "."}}}
_TOOL = {"function": {"name": "probe", "description": ".", "parameters": _PARAMETERS}}
_BARE_TOOL = {"function": {"name": "probe"}}
_INNER = {"type": "object", "properties": {"y": {"type": "string", "description": "."}}}
_AWKWARD_PARAMETERS = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "."},
        "x": {"$ref": "#/$defs/inner"},
        "y": {"type": "array", "items": _INNER},
        "z": {"type": "string", "enum": ["octavovalue"]},
    },
    "$defs": {"inner": _INNER},
}
_SYSTEM, _USER, _ASSISTANT, _DEVELOPER = (
    {"role": role, "content": "."} for role in ("system", "user", "assistant", "developer")
)
_RESULT_ROLES = ("tool_response", "observation", "ipython", "function")  # in place of "tool"
_UNKNOWN_ROLE = "octavorole"


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    dialect: Dialect
    boilerplate: str  # the lines that the template wrote around the probes


@lru_cache(maxsize=256)  # so once for each model
def traits_of(template: ChatTemplate, with_tools: bool) -> TemplateTraits:
    """A model may have a template of its own for conversations with tools."""
    if with_tools and not shows_tools(template):
        plain = traits_of(template, False)
        return replace(plain, dialect=replace(plain.dialect, describe_tools=True))
    prober = _Prober(template, [_TOOL] if with_tools else [])
    prober.probe_first_message()
    prober.probe_roles()
    # A role that is merely copied into the prompt says nothing of whether the model knows it.
    has_one_template = template.source(with_tools=True) == template.source()
    prober.probe_calls(knows_tools=(with_tools or has_one_template) and shows_tools(template))
    if with_tools and has_one_template:  # for tools that it fails on, which we then describe
        prober.change(always_tools=traits_of(template, False).dialect.always_tools)
    return TemplateTraits(prober.dialect, "\n".join(prober.lines))


@lru_cache(maxsize=256)
def shows_tools(template: ChatTemplate) -> bool:
    """Whether the template itself writes the tools' descriptions into the prompt."""
    return _Prober(template, [_TOOL]).probe_first_message()


@lru_cache(maxsize=256)
def shows_images(template: ChatTemplate, placeholder: str) -> bool:
    """A model with no template passes, to be refused as it is for any chat."""
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "."}]}
    prompt = _Prober(template, []).prompt([question], traits_of(template, False).dialect)
    return template.source() is None or placeholder in (prompt or "")


def with_whole_schemas(template: ChatTemplate, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    """The tools, changed as far as the template needs to show all of their parameters."""
    return (_may_hide_parameters(template) and _completed(template, tools)) or tools


@lru_cache(maxsize=256)
def _may_hide_parameters(template: ChatTemplate) -> bool:
    function = {"name": "probe", "description": ".", "parameters": _AWKWARD_PARAMETERS}
    tools = validate_chat(Chat([_USER], [{"function": function}])).tools
    return _completed(template, tools) != tools


def _completed(template: ChatTemplate, tools: Sequence[Tool]) -> tuple[Tool, ...] | None:
    """None if the template fails on them."""
    traits, question = traits_of(template, True), validate_chat(Chat([_USER]))

    def render(tagged: Sequence[Tool]) -> str:
        adapted = traits.dialect.adapt(replace(question, tools=tuple(tagged)), _write_names)
        return template.render(traits.dialect.to_chat(adapted))

    try:
        return with_hidden_parameters_described(tools, render, traits.boilerplate)
    except InvalidRequest:
        return None


def probe_prompt(template: ChatTemplate, with_tools: bool, variables: dict[str, Any]) -> str | None:
    """The prompt of one question under these variables, or None if the template refuses them."""
    with_tools = with_tools and shows_tools(template)
    prober = _Prober(template, [_TOOL] if with_tools else [], variables)
    return prober.prompt([_USER], traits_of(template, with_tools).dialect)


class _Prober:
    """Adds to its dialect, one habit of the template at a time."""

    def __init__(
        self, template: ChatTemplate, tools: list[Any], variables: dict[str, Any] | None = None
    ) -> None:
        self.dialect = Dialect()
        self.lines: dict[str, None] = {}
        self._template = template
        self._tools = tools
        self._variables = variables or {}

    def probe_first_message(self) -> bool:
        return self._settle([_USER], self._parts("user"), {"always_tools": True})

    def probe_roles(self) -> None:
        if self._tools and self.prompt([_USER], self.dialect, [_BARE_TOOL]) is None:
            self.change(complete_tools=True)
        self._settle([_SYSTEM, _USER], self._parts("system"), {"system_as_user": True})
        replied = [_USER, _ASSISTANT, _USER]
        self._settle(replied, self._parts("assistant"), {"always_reasoning": True})
        self._settle([_USER, _USER], {"alternate": True})
        self._settle([_SYSTEM, _SYSTEM, *replied, _SYSTEM, _USER], {"one_system_message": True})
        known, unknown = (
            self.prompt([_DEVELOPER | {"role": role}, _USER], self.dialect)
            for role in ("developer", _UNKNOWN_ROLE)
        )
        if known in (None, (unknown or "").replace(_UNKNOWN_ROLE, "developer")):
            self.change(developer_as_system=True)

    def probe_calls(self, knows_tools: bool) -> None:
        results = [self._parts("tool"), *({"result_role": role} for role in _RESULT_ROLES)]
        calls = [{}, {"short_ids": True}, {"text_arguments": True}, {"named_ids": True}]
        as_user = {"results_as_user": True}
        native = [call | result for result in ({}, *results, as_user) for call in calls]
        if not self._settle(_round_trip(1), *native):
            self.change(calls_as_text=True)
            if not (knows_tools and self._settle(_round_trip(1), *results)):
                self.change(**as_user)
        self._settle(_round_trip(2), {"one_call_a_turn": True})
        self._settle(_round_trip(1, text="."), {"text_apart_from_calls": True})
        self._settle(_round_trip(1, arguments="{"), {"object_arguments": True})

    def prompt(
        self, messages: list[Any], dialect: Dialect, tools: list[Any] | None = None
    ) -> str | None:
        """None if the template refuses the messages, or loses any part of them."""

        def render(conversation: Conversation) -> str:
            chat = dialect.to_chat(conversation)
            # Two prompts are compared, so the time of day must not be in them.
            variables = {**chat.template_kwargs, **self._variables, "strftime_now": str}
            return self._template.render(replace(chat, template_kwargs=variables))

        conversation = validate_chat(Chat(messages, tools or self._tools))
        try:
            lost, prompt = trace(dialect.adapt(conversation, _write_names), render)
        except InvalidRequest:
            return None
        self.lines |= dict.fromkeys(prompt.splitlines())
        return None if lost else prompt

    def _settle(self, messages: list[Any], *changes: dict[str, Any]) -> bool:
        """Makes the first change under which the messages are shown, unless they already are."""
        for change in ({}, *changes):
            if self.prompt(messages, replace(self.dialect, **change)) is not None:
                self.change(**change)
                return True
        return False

    def change(self, **change: Any) -> None:
        self.dialect = replace(self.dialect, **change)

    def _parts(self, role: str) -> dict[str, Any]:
        return {"roles_with_parts": self.dialect.roles_with_parts | {role}}


def _round_trip(count: int, text: str = "", arguments: str = '{"x": "."}') -> list[Any]:
    function = {"name": "probe", "arguments": arguments}
    calls = [{"id": f"call_{number}", "function": function} for number in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "."} for call in calls]
    return [_USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _write_names(calls: Sequence[tuple[str, Any]]) -> str:
    """A probe asks only whether text is shown, so the format of its calls does not matter."""
    return " ".join(name for name, _ in calls)
