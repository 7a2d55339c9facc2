"""From OpenAI's messages and tools to a `Chat` of which the template drops nothing.

Many templates ignore tools, and some ignore the calls of earlier turns. What a template would
leave out is written into the messages' text instead.
"""

import hashlib
import json
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat.messages import clean_chat
from octavo_core.chat.template_probe import TemplateCapabilities
from octavo_core.chat.tool_formats import PLAIN_JSON, ToolFormat
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate
from router.openai.requests import Conversation, Message, Tool

Turn = dict[str, Any]

SHORT_ID_CHARS = 9

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply in this form:
{example}
If none is needed, answer directly."""


def offered_tools(conversation: Conversation) -> list[Tool]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def chat_of(
    conversation: Conversation, template: ChatTemplate, dialect: TemplateCapabilities
) -> Chat:
    tools = [
        tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})
        for tool in offered_tools(conversation)
    ]
    source = template.source(with_tools=bool(tools)) or ""
    form = dialect.format or PLAIN_JSON
    cleaned = clean_chat(Chat([_turn(each, source, form) for each in conversation.messages], tools))
    turns = [_with_calls_shown(dict(turn), dialect, form) for turn in cleaned.messages]
    if not dialect.shows_tools:
        turns = _describe_tools(_results_as_user(turns), tools, form)
    return Chat(
        turns,
        tools if dialect.shows_tools else (),
        _variables(conversation, source),
        conversation.add_generation_prompt,
        conversation.continue_final_message,
    )


def _turn(message: Message, template_source: str, form: ToolFormat) -> Turn:
    turn = message.model_dump(exclude_none=True)
    if message.role == "developer" and "developer" not in template_source:
        turn["role"] = "system"
    if reasoning := message.reasoning or message.reasoning_content:
        turn["reasoning"] = turn["reasoning_content"] = reasoning
    if form.short_ids:
        for call in turn["tool_calls"]:
            call["id"] = _short_id(call["id"])
        if message.tool_call_id is not None:
            turn["tool_call_id"] = _short_id(message.tool_call_id)
    return turn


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
        variables["documents"] = conversation.documents
    if (effort := conversation.reasoning_effort) is not None:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        can_adjust = "reasoning_effort" in template_source or "enable_thinking" in template_source
        if not can_adjust and (effort != "none" or "think>" in template_source):
            raise InvalidRequest("reasoning_effort", "this model's chat template cannot set it")
    return variables | conversation.chat_template_kwargs


def _with_calls_shown(turn: Turn, dialect: TemplateCapabilities, form: ToolFormat) -> Turn:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    if functions and not (dialect.shows_calls if len(functions) > 1 else dialect.shows_call):
        del turn["tool_calls"]
        spelled = _spelled([(each["name"], each["arguments"]) for each in functions], form)
        turn["content"] = f"{turn['content']}\n{spelled}" if turn["content"] else spelled
    return turn


def _spelled(calls: list[tuple[str, Any]], form: ToolFormat) -> str:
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


def _describe_tools(turns: list[Turn], tools: list[dict[str, Any]], form: ToolFormat) -> list[Turn]:
    """Adds to the first message, and makes no system message: some templates refuse one."""
    if not tools:
        return turns
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(_json(tool["function"]) for tool in tools),
        example=_spelled([("FUNCTION", {"ARGUMENT": "VALUE"})], form),
    )
    first, *rest = turns
    parts = [first["content"], instructions]
    content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
    return [{**first, "content": content}, *rest]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
