"""Checks a conversation and puts it in the one form that chat templates are written for."""

from dataclasses import replace
from typing import Any

from octavo_core.api import checks
from octavo_core.api.call import Chat
from octavo_core.api.limits import MAX_MESSAGES, MAX_PROMPT_CHARS, MAX_TOOLS
from octavo_core.errors import InvalidRequest

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def clean_chat(chat: Chat) -> Chat:
    """A copy made of plain JSON values, with text for content and objects for arguments."""
    copier = checks.JsonCopier(MAX_PROMPT_CHARS)
    messages = checks.sequence("messages", chat.messages, MAX_MESSAGES)
    if not messages:
        raise InvalidRequest("messages", "must hold at least one message")
    variables = copier.object("template_kwargs", chat.template_kwargs)
    for name in _OWN_VARIABLES:
        if name in variables:
            raise InvalidRequest("template_kwargs", f"may not set {name}")
    checks.boolean("add_generation_prompt", chat.add_generation_prompt)
    checks.boolean("continue_final_message", chat.continue_final_message)
    tools = checks.sequence("tools", chat.tools, MAX_TOOLS)
    return replace(
        chat,
        messages=[_message(f"messages[{i}]", each, copier) for i, each in enumerate(messages)],
        tools=[copier.object(f"tools[{i}]", each) for i, each in enumerate(tools)],
        template_kwargs=variables,
    )


def _message(field: str, given: object, copier: checks.JsonCopier) -> dict[str, Any]:
    # Templates ask whether a key is present, so an empty one must be absent.
    items = copier.object(field, given).items()
    message = {key: value for key, value in items if value is not None and value != []}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequest(f"{field}.role", 'must be a string such as "user"')
    message["content"] = _content(f"{field}.content", message.get("content", ""))
    if "tool_calls" in message:
        calls = checks.sequence(f"{field}.tool_calls", message["tool_calls"], MAX_TOOLS)
        for index, call in enumerate(calls):
            _parse_arguments(f"{field}.tool_calls[{index}]", call, copier)
    return message


def _content(field: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(field, "must be a string or a list of text parts")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(field, "only text parts are supported")
    return "\n".join(map(str, texts))


def _parse_arguments(field: str, call: object, copier: checks.JsonCopier) -> None:
    """Clients send arguments as JSON text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise InvalidRequest(field, "must be an object that describes a function call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = copier.copy(field, checks.parse_json(f"{field}.arguments", arguments))
    function["arguments"] = arguments
