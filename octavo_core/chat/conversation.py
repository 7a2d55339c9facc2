"""From a `Conversation` to a prompt of which the template has dropped nothing.

Many templates ignore tools, and some ignore the calls of earlier turns. What a template would
leave out is written into the messages' text instead.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat.messages import Conversation, Message
from octavo_core.chat.template_probe import TemplateCapabilities
from octavo_core.chat.tool_formats import PLAIN_JSON, SHORT_ID_CHARS, ToolFormat
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate

Turn = dict[str, Any]  # a message as a template reads it

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply in this form:
{example}
If none is needed, answer directly."""


def render(
    conversation: Conversation, template: ChatTemplate, capabilities: TemplateCapabilities
) -> str:
    tools = [tool.definition for tool in conversation.tools]
    source = template.source(with_tools=bool(tools)) or ""
    form = capabilities.format or PLAIN_JSON
    turns = [_turn(each, source, capabilities, form) for each in conversation.messages]
    if not capabilities.shows_tools:
        turns, tools = _describe_tools(_results_as_user(turns), tools, form), []
    variables = _variables(conversation, source)
    ending = conversation.add_generation_prompt, conversation.continue_final_message
    return template.render(Chat(turns, tools, variables, *ending))


def _turn(
    message: Message, template_source: str, capabilities: TemplateCapabilities, form: ToolFormat
) -> Turn:
    call_id = _short_id if form.short_ids else str
    turn: Turn = {"role": message.role, "content": message.text}
    if message.role == "developer" and "developer" not in template_source:
        turn["role"] = "system"
    if message.name:
        turn["name"] = message.name
    calls = message.tool_calls
    if calls and (capabilities.shows_calls if len(calls) > 1 else capabilities.shows_call):
        turn["tool_calls"] = [
            {
                "id": call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments, **call.function_extra},
                **call.extra,
            }
            for call in calls
        ]
    elif calls:
        written = _calls_as_text([(call.name, call.arguments) for call in calls], form)
        turn["content"] = f"{message.text}\n{written}" if message.text else written
    if message.tool_call_id is not None:
        turn["tool_call_id"] = call_id(message.tool_call_id)
    if message.reasoning:
        turn["reasoning"] = turn["reasoning_content"] = message.reasoning
    return {**turn, **message.extra}


def _short_id(given: str) -> str:
    """A conversation may have begun with another model, whose ids the template would refuse."""
    if len(given) == SHORT_ID_CHARS and given.isalnum():
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:SHORT_ID_CHARS]


def _variables(conversation: Conversation, template_source: str) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if conversation.documents:
        if "documents" not in template_source:
            raise InvalidRequest("documents", "this model's chat template ignores them")
        variables["documents"] = list(conversation.documents)
    if (effort := conversation.reasoning_effort) is not None:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        can_adjust = "reasoning_effort" in template_source or "enable_thinking" in template_source
        if not can_adjust and (effort != "none" or "think>" in template_source):
            raise InvalidRequest("reasoning_effort", "this model's chat template cannot set it")
    return {**variables, **conversation.template_kwargs}


def _calls_as_text(calls: list[tuple[str, Any]], form: ToolFormat) -> str:
    opener = form.openers[0] if form.openers else ""
    objects = [_json({"name": name, form.arguments_key: arguments}) for name, arguments in calls]
    if form.listed:
        return f"{opener}[{', '.join(objects)}]"
    if form.unmarked:
        return "; ".join(objects)
    return "\n".join(f"{opener}{each}{form.closer}" for each in objects)


def _results_as_user(turns: list[Turn]) -> list[Turn]:
    """Such a model knows no tool role, and its template may insist that turns alternate."""
    runs: list[list[Turn]] = []
    after_result = False
    for turn in turns:
        if is_result := turn["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        if after_result and turn["role"] == "user":
            runs[-1].append(turn)
        else:
            runs.append([turn])
        after_result = is_result
    return [{**run[0], "content": "\n".join(turn["content"] for turn in run)} for run in runs]


def _describe_tools(
    turns: list[Turn], tools: Sequence[Mapping[str, Any]], form: ToolFormat
) -> list[Turn]:
    """Adds to the first message, and makes no system message: some templates refuse one."""
    if not tools:
        return turns
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(_json(tool.get("function", tool)) for tool in tools),
        example=_calls_as_text([("FUNCTION", {"ARGUMENT": "VALUE"})], form),
    )
    first, *rest = turns
    parts = [first["content"], instructions]
    content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
    return [{**first, "content": content}, *rest]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
