"""Ways to say the same conversation in other messages, for a template that needs it.

Each keeps all of the text and the images, and a rewritten message keeps the `field` of the one it
came from.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any, cast

from octavo_core.chat.messages import FunctionCall, Message, Part, TextPart, Tool

Messages = Sequence[Message]
# Writes (name, arguments) pairs as the model would, in the format that its replies are read in.
CallWriter = Callable[[Sequence[tuple[str, Any]]], str]

_ROLE_BY_ALIAS = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "function": "tool",
    "ipython": "tool",
    **dict.fromkeys(("ai", "bot", "chatbot", "model"), "assistant"),
}
# Where turns must alternate and one is missing. Some templates refuse an empty one.
_FILLERS = {"user": "Continue.", "assistant": "OK."}
_SHORT_ID_CHARS = 9
_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply in this form:
{example}
If none is needed, answer directly."""


def rename_role(messages: Messages, old: str, new: str) -> Messages:
    return [replace(each, role=new) if each.role == old else each for each in messages]


def usual_roles(messages: Messages) -> Messages:
    """A role that no template knows is a user who is introduced by it."""
    return [
        replace(each, role=role)
        if (role := _ROLE_BY_ALIAS.get(each.role.lower()))
        else replace(_wrapped(each, f"{each.role}: "), role="user")
        for each in messages
    ]


def join_parts(messages: Messages) -> Messages:
    return list(map(_wrapped, messages))


def one_system_message(messages: Messages) -> Messages:
    """A later one stays in its place, as the user's, so that the cached prefix stays valid."""
    leading = _leading_system_messages(messages)
    first = messages[:leading]
    if leading > 1:
        first = [replace(_merged(first), role="system")]
    later = (replace(m, role="user") if _is_system(m) else m for m in messages[leading:])
    return [*first, *later]


def system_as_user(messages: Messages) -> Messages:
    leading = _leading_system_messages(messages)
    messages = [replace(each, role="user") if _is_system(each) else each for each in messages]
    if 0 < leading < len(messages) and messages[leading].role == "user":
        leading += 1
    return [_merged(messages[:leading]), *messages[leading:]] if leading else messages


def alternate(messages: Messages) -> Messages:
    """The user speaks first, and then only after an assistant's turn that calls no tool."""
    result: list[Message] = []
    for message in _merge_neighbours(messages):
        before = result[-1].role if result else "system"
        if message.role == "assistant" and before in ("system", "developer"):
            result.append(_filler("user", message))
        elif message.role == "user" and before == "tool":
            result.append(_filler("assistant", message))
        result.append(message)
    return result


def text_apart_from_calls(messages: Messages, must_alternate: bool) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls and (message.text.strip() or message.images):
            yield replace(message, tool_calls=(), reasoning="")
            if must_alternate:
                yield _filler("user", message)
            message = _emptied(message)
        yield message


def one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Each call is followed by its own result: the one with its id, or else the next."""
    calls: Sequence[Message] = ()
    for is_result, run in groupby(messages, lambda each: each.role == "tool"):
        if is_result:
            yield from _interleaved(calls, list(run))
            calls = ()
            continue
        for message in run:
            yield from calls
            calls = _split_calls(message)
    yield from calls


def calls_as_text(messages: Messages, write_calls: CallWriter) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls:
            written = write_calls([(c.name, as_object(c).arguments) for c in message.tool_calls])
            after = f"\n{written}" if message.text else written
            message = replace(_wrapped(message, after=after), tool_calls=())
        yield message


def result_images_as_user(messages: Messages) -> Iterator[Message]:
    """The results keep their text, and a user's message after them shows their images."""
    for is_result, group in groupby(messages, lambda each: each.role == "tool"):
        run = list(group)
        if is_result and (images := tuple(image for each in run for image in each.images)):
            yield from (replace(each, parts=(TextPart(each.text),)) for each in run)
            yield Message(field=run[0].field, role="user", parts=images)
        else:
            yield from run


def results_as_user(messages: Messages) -> Messages:
    """A run of results and a user's message after it are one turn, as turns may alternate."""
    runs: list[list[Message]] = []
    after_result = False
    for message in messages:
        if is_result := message.role == "tool":
            parts = _wrapped(message, "<tool_response>", "</tool_response>").parts
            message = Message(field=message.field, role="user", parts=parts)
        if after_result and message.role == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        after_result = is_result
    return [_merged(run, "\n") for run in runs]


def describe_tools(messages: Messages, tools: Sequence[Tool], write_calls: CallWriter) -> Messages:
    """Adds to the first message, and makes no system message: some templates refuse one."""
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools),
        example=write_calls([("FUNCTION", {"ARGUMENT": "VALUE"})]),
    )
    first, *rest = messages
    if _is_system(first):
        return [_wrapped(first, after=f"\n\n{instructions}"), *rest]
    if first.role == "user":
        return [_wrapped(first, f"{instructions}\n\n"), *rest]
    return [Message(field="tools", role="user", parts=(TextPart(instructions),)), *messages]


def complete_tool(tool: Tool) -> Tool:
    """With the keys that OpenAI's API lets a tool leave out, and in that API's form."""
    parameters = {"type": "object", "properties": {}} | dict(tool.parameters)
    function = {"name": tool.name, "description": "", **tool.function, "parameters": parameters}
    return replace(tool, definition={"type": "function", "function": function})


def map_calls(messages: Messages, change: Callable[[FunctionCall], FunctionCall]) -> Messages:
    return [
        replace(each, tool_calls=tuple(map(change, each.tool_calls))) if each.tool_calls else each
        for each in messages
    ]


def as_object(call: FunctionCall) -> FunctionCall:
    """For arguments that were cut off, or are JSON of another kind."""
    is_object = isinstance(call.arguments, dict)
    return call if is_object else replace(call, arguments={"raw_arguments": call.arguments})


def as_json_text(call: FunctionCall) -> FunctionCall:
    if isinstance(call.arguments, str):
        return call
    return replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False))


def short_ids(messages: Messages) -> Messages:
    """A conversation may have begun with another model, whose ids the template would refuse."""
    return [
        replace(each, tool_call_id=_short_id(each.tool_call_id or ""))
        if each.role == "tool"
        else each
        for each in map_calls(messages, lambda call: replace(call, id=_short_id(call.id)))
    ]


def named_ids(messages: Messages) -> Iterator[Message]:
    """For a template that shows only a call's id, and expects it to hold the function's name."""
    numbers = count()
    renamed: dict[str, str] = {}
    for message in messages:
        calls = [replace(c, id=f"functions.{c.name}:{next(numbers)}") for c in message.tool_calls]
        renamed |= {old.id: new.id for old, new in zip(message.tool_calls, calls, strict=True)}
        answered = message.tool_call_id and renamed.get(message.tool_call_id, message.tool_call_id)
        yield replace(message, tool_calls=tuple(calls), tool_call_id=answered)


def _short_id(given: str) -> str:
    if len(given) == _SHORT_ID_CHARS and given.isalnum():
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID_CHARS]


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _leading_system_messages(messages: Messages) -> int:
    return next((i for i, each in enumerate(messages) if not _is_system(each)), len(messages))


def _emptied(message: Message) -> Message:
    return replace(message, parts=(TextPart(""),))


def _wrapped(message: Message, before: str = "", after: str = "") -> Message:
    parts = TextPart(before), *_joined(message.parts, "\n"), TextPart(after)
    return replace(message, parts=_joined(parts, ""))


def _joined(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """Each run of texts becomes one, which is left out if it is empty and not alone."""
    joined: list[Part] = []
    for is_text, run in groupby(parts, lambda each: isinstance(each, TextPart)):
        if not is_text:
            joined += run
        elif text := separator.join(cast(TextPart, each).text for each in run):
            joined.append(TextPart(text))
    return tuple(joined) or (TextPart(""),)


def _filler(role: str, beside: Message) -> Message:
    return Message(field=beside.field, role=role, parts=(TextPart(_FILLERS[role]),))


def _merged(run: Messages, separator: str = "\n\n") -> Message:
    if len(run) == 1:
        return run[0]
    shown = (each for each in run if each.text or each.images)
    return replace(
        run[0],
        parts=_joined((part for each in shown for part in _joined(each.parts, "\n")), separator),
        reasoning=separator.join(each.reasoning for each in run if each.reasoning),
        tool_calls=tuple(call for each in run for call in each.tool_calls),
    )


def _merge_neighbours(messages: Messages) -> Iterator[Message]:
    for role, group in groupby(messages, lambda each: each.role):
        run = list(group)
        yield from [_merged(run)] if role in _FILLERS else run


def _split_calls(message: Message) -> Messages:
    if len(message.tool_calls) < 2:
        return [message]
    first, *rest = message.tool_calls
    bare = replace(_emptied(message), reasoning="")
    return [replace(message, tool_calls=(first,)), *(replace(bare, tool_calls=(c,)) for c in rest)]


def _interleaved(calls: Messages, results: list[Message]) -> Iterator[Message]:
    places = {call.id: i for i, each in enumerate(calls) for call in each.tool_calls}
    if len(places) < len(calls):  # the ids repeat, or are left out
        places = {}
    placed = [(places.get(each.tool_call_id or "", i), each) for i, each in enumerate(results)]
    for _, message in sorted([*enumerate(calls), *placed], key=lambda pair: pair[0]):
        yield message
