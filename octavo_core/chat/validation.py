"""From a `Chat`, which may hold any Python object, to a `Conversation`.

Whatever means the same comes out the same, so a prompt does not depend on the order of a client's
keys, on whether it writes null, or on the API that it used.
"""

from contextlib import suppress
from typing import Any

from octavo_core.api import checks
from octavo_core.api.call import Chat
from octavo_core.api.limits import MAX_LABEL_CHARS, MAX_MESSAGES, MAX_PROMPT_CHARS, MAX_TOOLS
from octavo_core.chat.image_parts import is_image, parts_of, why_unsupported
from octavo_core.chat.messages import (
    Conversation,
    FunctionCall,
    ImagePart,
    Message,
    Part,
    TextPart,
    Tool,
)
from octavo_core.errors import InvalidRequest

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # clients and templates differ

_IMAGE = {"type": "image"}
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_PARTS_KEYED_BY_TYPE = ("refusal", "thinking", "reasoning")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CALL_KEYS = ("id", "type", "function", "name", "arguments")
_FUNCTION_KEYS = ("name", "description", "parameters")  # in the order that models are trained on


def validate_chat(chat: Chat) -> Conversation:
    """The result shares nothing with the caller's values. Raises `InvalidRequest`."""
    copier = checks.JsonCopier(MAX_PROMPT_CHARS)
    messages = checks.sequence("messages", chat.messages, MAX_MESSAGES)
    if not messages:
        raise InvalidRequest("messages", "must hold at least one message")
    variables = copier.object("template_kwargs", chat.template_kwargs)
    for name in _OWN_VARIABLES:
        if name in variables:
            raise InvalidRequest("template_kwargs", f"may not set {name}")
    tools = [] if chat.tool_choice == "none" else checks.sequence("tools", chat.tools, MAX_TOOLS)
    documents = checks.sequence("documents", chat.documents, MAX_MESSAGES)
    if chat.reasoning_effort is not None:
        checks.text("reasoning_effort", chat.reasoning_effort, MAX_LABEL_CHARS)
    checks.boolean("add_generation_prompt", chat.add_generation_prompt)
    checks.boolean("continue_final_message", chat.continue_final_message)
    return Conversation(
        messages=tuple(_message(f"messages[{i}]", each, copier) for i, each in enumerate(messages)),
        tools=tuple(_tool(f"tools[{i}]", each, copier) for i, each in enumerate(tools)),
        tool_choice=chat.tool_choice,
        parallel_tool_calls=chat.parallel_tool_calls,
        documents=tuple(copier.object("documents", each) for each in documents),
        reasoning_effort=chat.reasoning_effort,
        template_kwargs=variables,
        add_generation_prompt=bool(chat.add_generation_prompt),
        continue_final_message=bool(chat.continue_final_message),
    )


def _message(field: str, given: Any, copier: checks.JsonCopier) -> Message:
    if any(map(is_image, listed := parts_of(given))):  # files have limits of their own
        given = {**given, "content": [_IMAGE if is_image(each) else each for each in listed]}
    # Templates ask whether a key is present, so an empty one must be absent.
    items = copier.object(field, given).items()
    rest = {key: value for key, value in items if value is not None and value != []}
    role = rest.pop("role", None)
    if not isinstance(role, str) or not role:
        raise InvalidRequest(f"{field}.role", 'must be a string such as "user"')
    parts, thoughts = _content(f"{field}.content", rest.pop("content", ""), role)
    if not rest:
        return Message(field=field, role=role, parts=parts, reasoning=thoughts)
    if refusal := _pop_text(field, rest, "refusal"):
        last = TextPart(refusal)
        parts = (*(each for each in parts if each not in (TextPart(""), last)), last)
    calls = checks.sequence(f"{field}.tool_calls", rest.pop("tool_calls", ()), MAX_TOOLS)
    if "function_call" in rest:  # what OpenAI's API had before `tool_calls`
        calls.append({"function": rest.pop("function_call")})
    reasoning = [_pop_text(field, rest, key) for key in REASONING_KEYS]
    return Message(
        field=field,
        role=role,
        parts=parts,
        name=_pop_text(field, rest, "name") or "",
        reasoning=next(filter(None, reasoning), thoughts),
        tool_calls=tuple(
            _call(f"{field}.tool_calls[{i}]", each, copier) for i, each in enumerate(calls)
        ),
        tool_call_id=_pop_text(field, rest, "tool_call_id"),
        extra=rest,
    )


def _pop_text(field: str, source: dict[str, Any], key: str) -> str | None:
    value = source.pop(key, None)
    if value is not None and type(value) not in (str, int):  # some programs number their calls
        raise checks.wrong_type(f"{field}.{key}", "a string", value)
    return None if value is None else str(value)


def _content(field: str, content: object, role: str) -> tuple[tuple[Part, ...], str]:
    """The parts, and the reasoning that an assistant's message has among them."""
    if isinstance(content, str):
        return (TextPart(content),), ""
    if not isinstance(content, list):
        raise InvalidRequest(field, "must be a string or a list of parts")
    parts: list[Part] = []
    thoughts = []
    for place, each in enumerate(content):
        kind = each.get("type") if isinstance(each, dict) else None
        if kind == "image":
            parts.append(ImagePart(f"{field}[{place}]"))
        elif role != "assistant" or kind not in _THINKING_PARTS:
            parts.append(TextPart(_part_text(field, each)))
        elif kind != "redacted_thinking":  # which only its own provider can read
            thoughts.append(_part_text(field, each))
    return tuple(parts) or (TextPart(""),), "\n".join(thoughts)


def _part_text(field: str, given: object) -> str:
    text = given
    if isinstance(given, dict):
        kind = given.get("type")
        text = given.get("text", given.get(kind) if kind in _PARTS_KEYED_BY_TYPE else None)
        if kind == "thinking" and isinstance(text, list):  # Mistral's holds parts of its own
            return "".join(_part_text(field, each) for each in text)
    if not isinstance(text, str):
        reason = why_unsupported(given) if isinstance(given, dict) else None
        raise InvalidRequest(field, reason or "only text and image parts are supported")
    return text


def _call(field: str, given: Any, copier: checks.JsonCopier) -> FunctionCall:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict):
        raise InvalidRequest(field, "must be an object that describes a function call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(InvalidRequest):  # a call that was cut off is sent back as it came
            arguments = copier.copy(field, checks.parse_json(field, arguments))
    call_id, name = _pop_text(field, given, "id"), _pop_text(field, function, "name")
    extra = {} if function is given else _unknown_keys(given)
    return FunctionCall(call_id or "", name or "", arguments, extra, _unknown_keys(function))


def _unknown_keys(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key not in _CALL_KEYS}


def _tool(field: str, value: object, copier: checks.JsonCopier) -> Tool:
    """Some templates ask for another form than OpenAI's. Such a tool goes to them as it is."""
    given = copier.object(field, value)
    function, definition, strict = given.get("function"), given, False
    if isinstance(function, dict):
        strict = function.pop("strict", False) is True
        ordered = dict.fromkeys(_FUNCTION_KEYS) | function
        function = {key: value for key, value in ordered.items() if value is not None}
        definition = {"type": "function"} | given | {"function": function}
    else:
        function = given
    parameters = function.get("parameters")
    return Tool(
        name=str(function.get("name", "")),
        parameters=parameters if isinstance(parameters, dict) else {},
        strict=strict,
        definition=definition,
        field=field,
    )
