"""Whether all of a conversation is in its prompt.

`is_evident` looks for each piece in the prompt itself, which settles nearly every request. Where
it cannot tell, as when a template edits a text, `trace` renders again with a tag in every piece.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from octavo_core.chat.messages import Conversation, FunctionCall, Message, Part, TextPart, Tool

Kind = Literal["system", "text", "text beside calls", "call", "result", "tool", "document", "image"]

_SYSTEM_ROLES = ("system", "developer")
_EDGE_CHARS = 96  # a text is known by its two ends
_SHORT_CHARS = 16  # less than this could be the template's own words
_UNESCAPED = re.compile(r"[^\"'\\\x00-\x1f]+")  # the same inside a JSON or a Python string
_TAG = re.compile(r"octavotag(\d+)x", re.IGNORECASE)


class Piece(NamedTuple):
    field: str  # as the caller would name it
    kind: Kind


class Trace(NamedTuple):
    lost: list[Piece]
    prompt: str  # without the tags


def is_evident(conversation: Conversation, prompt: str, boilerplate: str) -> bool:
    """`boilerplate` is what the template is known to write of its own accord."""
    # A template may move any of these as a whole, but keeps the order within it.
    sequences = (
        _message_texts(m for m in conversation.messages if m.role not in _SYSTEM_ROLES),
        _message_texts(m for m in conversation.messages if m.role in _SYSTEM_ROLES),
        (_description(tool) or tool.name for tool in conversation.tools),
        (document.get(_main_key(document), "") for document in conversation.documents),
    )
    return all(_are_in_order(texts, prompt, boilerplate) for texts in sequences)


def _message_texts(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        for part in message.parts:
            if isinstance(part, TextPart):
                yield part.text
        for call in message.tool_calls:
            yield call.name
            given = call.arguments
            yield given.get(_main_key(given), "") if isinstance(given, dict) else str(given)


def _are_in_order(texts: Iterable[str], prompt: str, boilerplate: str) -> bool:
    at = 0
    for text in filter(str.strip, texts):
        is_long = len(text) >= 2 * _EDGE_CHARS
        for edge in (text[:_EDGE_CHARS], text[-_EDGE_CHARS:]) if is_long else (text,):
            sample = max(_UNESCAPED.findall(edge), key=len, default="").strip()
            if len(sample) >= _SHORT_CHARS:
                at = prompt.find(sample, at)
            elif sample and _find_word(boilerplate, sample, 0) < 0:
                at = _find_word(prompt, sample, at)
            else:
                return False
            if at < 0:
                return False
            at += len(sample)
    return True


def _find_word(text: str, word: str, start: int) -> int:
    """As `str.find`, but not inside a longer word."""
    while (at := text.find(word, start)) >= 0:
        end = at + len(word)
        joins_before = word[0].isalnum() and text[at - 1 : at].isalnum()
        if not joins_before and not (word[-1].isalnum() and text[end : end + 1].isalnum()):
            break
        start = at + 1
    return at


def _description(tool: Tool) -> str:
    description = tool.function.get("description")
    return description.strip() if isinstance(description, str) else ""


def _main_key(values: Mapping[str, Any]) -> str:
    """The key of the longest string; or, if there is none, a key that is absent."""
    lengths = {key: len(value) for key, value in values.items() if isinstance(value, str)}
    return "text" if "text" in lengths else max(lengths, key=lengths.__getitem__, default="\0")


def trace(conversation: Conversation, render: Callable[[Conversation], str]) -> Trace:
    """Raises whatever `render` raises."""
    tagger = _Tagger()
    tagged = replace(
        conversation,
        tools=tuple(map(tagger.tool, conversation.tools)),
        documents=tuple(map(tagger.document, conversation.documents)),
        messages=tuple(map(tagger.message, conversation.messages)),
    )
    prompt = render(tagged)
    shown = set(_TAG.findall(prompt))
    lost = [piece for number, piece in enumerate(tagger.pieces) if str(number) not in shown]
    return Trace(lost, _TAG.sub("", prompt))


class _Tagger:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []  # by the number in the tag

    def message(self, message: Message) -> Message:
        piece = Piece(message.field, _kind(message))
        parts = [self._part(piece, each, message.role) for each in message.parts]
        calls = [self._call(Piece(message.field, "call"), each) for each in message.tool_calls]
        return replace(message, parts=tuple(parts), tool_calls=tuple(calls))

    def tool(self, tool: Tool) -> Tool:
        piece, function = Piece(tool.field, "tool"), dict(tool.function)
        if tool.name:
            function["name"] = tool.name + self._tag(piece)
        if description := _description(tool):
            function["description"] = self._tag(piece) + description + self._tag(piece)
        if (properties := tool.parameters.get("properties")) and isinstance(properties, dict):
            added = {self._tag(piece): {"type": "string", "description": "."}}
            function["parameters"] = {**tool.parameters, "properties": properties | added}
        return tool.with_function(function)

    def document(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        key = _main_key(document)
        return {**document, key: document.get(key, "") + self._tag(Piece("documents", "document"))}

    def _part(self, piece: Piece, part: Part, role: str) -> Part:
        if not isinstance(part, TextPart) or not part.text.strip():
            return part
        if role == "assistant":  # a template may cut the reasoning out of it, as the model expects
            return TextPart(self._tag(piece))
        return TextPart(self._tag(piece) + part.text + self._tag(piece))

    def _call(self, piece: Piece, call: FunctionCall) -> FunctionCall:
        arguments = call.arguments
        if isinstance(arguments, dict):
            arguments = arguments | {"tag": self._tag(piece)} if arguments else arguments
        else:
            arguments = self._tag(piece) if isinstance(arguments, str) else [self._tag(piece)]
        return replace(call, name=call.name + self._tag(piece), arguments=arguments)

    def _tag(self, piece: Piece) -> str:
        self.pieces.append(piece)
        return f"octavotag{len(self.pieces) - 1}x"


def _kind(message: Message) -> Kind:
    if message.role in _SYSTEM_ROLES:
        return "system"
    if message.role == "tool" or message.tool_call_id is not None:
        return "result"
    return "text beside calls" if message.tool_calls else "text"
