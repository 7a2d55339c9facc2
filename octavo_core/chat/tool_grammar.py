"""Grammars that make a model call its tools, or keep its calls to their schemas.

They write calls in the model's own format. It then writes what it was trained to write, decides
for itself how many calls to make, and is read by the same parser as when it is free.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from octavo_core.api.call import Chat, NamedTool
from octavo_core.api.limits import MAX_TOOLS
from octavo_core.api.sampling_params import SamplingParams, grammar_field
from octavo_core.chat.messages import Conversation, Tool
from octavo_core.chat.tool_formats import ToolFormat
from octavo_core.errors import InvalidRequest
from octavo_core.structured.grammar import lark_json, lark_literal
from octavo_core.structured.json_schema import ANY_OBJECT
from octavo_core.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_BLANK = r"/[ \n]/?"
_ANYTHING = "/(?s:.*)/"
_LOOKS_LIKE_A_CALL = r'/\s*\[?\s*\{\s*"(name|type|id|arguments|parameters)"/'


class ToolGrammar(NamedTuple):
    params: SamplingParams  # the caller's, with this as their only grammar
    field: str  # what a fault in the grammar is blamed on


def may_need_grammar(chat: Chat) -> bool:
    """Whether the tools alone ask for a grammar. It is cheap enough to ask before validation."""
    if chat.tool_choice != "auto":
        return chat.tool_choice not in (None, "none")
    functions = (tool.get("function") for tool in chat.tools[:MAX_TOOLS])
    return any(isinstance(each, Mapping) and each.get("strict") for each in functions)


def tool_grammar(
    conversation: Conversation, params: SamplingParams, form: ToolFormat, tokenizer: Tokenizer
) -> ToolGrammar | None:
    """The grammar of a reply that may call tools. The one in `params` is that of its content."""
    choice, tools = conversation.tool_choice, conversation.tools
    several = conversation.parallel_tool_calls
    if isinstance(choice, NamedTool):
        tools, several = tuple(each for each in tools if each.name == choice.name)[:1], False
        if not tools:
            raise InvalidRequest("tool_choice", "names a function that is not among the tools")

    # Frameworks send a response format with every turn, also with those that must call a tool.
    if (answer := grammar_field(params)) and answer != "json_schema":
        raise InvalidRequest(answer, "cannot be combined with tools")

    rules, field = _Rules(form, tokenizer, several), "tools"
    if choice != "auto":
        start = rules.only_calls()
    elif answer:
        if not form.openers:
            raise InvalidRequest(answer, 'cannot be combined with tool_choice "auto"')
        start, field = (
            rules.calls_or_json(lark_json(params.json_schema, answer)),
            f"tools or {answer}",
        )
    elif any(tool.strict for tool in tools):
        start = rules.calls_or_text()
    else:
        return None
    schemas = {each.name: _schema(each, each.strict or choice != "auto") for each in tools}
    source = "\n".join([*start, *rules.calls(schemas)])
    return ToolGrammar(replace(params, json_schema=None, lark_grammar=source), field)


def _schema(tool: Tool, enforced: bool) -> dict[str, Any]:
    if not enforced:
        return ANY_OBJECT
    return {**ANY_OBJECT, **tool.parameters} if tool.parameters else _NO_ARGUMENTS


class _Rules:
    """Lark rules. `calls` is all that follows the first opener; the rest differ in `start`."""

    def __init__(self, form: ToolFormat, tokenizer: Tokenizer, several: bool) -> None:
        self._form = form
        self._tokenizer = tokenizer
        self._several = several
        self._opener = self._literal(form.openers[0]) if form.openers else ""

    def only_calls(self) -> list[str]:
        optional = "?" if self._opener and self._form.unmarked else ""
        return [f"start: {self._opener}{optional} calls"]

    def calls_or_json(self, answer: str) -> list[str]:
        return [f"start: {self._opener} calls | answer", f"answer: {answer}"]

    def calls_or_text(self) -> list[str]:
        """Free text, in which nothing that the parser would take for a call can be written."""
        forbidden = [f"{_ANYTHING} {json.dumps(opener)}" for opener in self._form.openers]
        starts = ["TEXT?", "opened calls"]
        if self._form.unmarked:
            forbidden.append(_LOOKS_LIKE_A_CALL)
            starts.append("calls")
        if self._opener.startswith("<["):
            opened = f"opened: TEXT? {self._opener}"
        else:
            opened = f"opened[lazy]: {_ANYTHING} {self._opener}"
        text = f"TEXT: /(?s:.+)/ & ~(({' | '.join(forbidden)}) {_ANYTHING})"
        return [f"start: {' | '.join(starts)}", opened, text]

    def calls(self, schemas: dict[str, dict[str, Any]]) -> list[str]:
        form = self._form
        bare = bool(form.infixes) and self._tokenizer.token_id(form.infixes[-1]) is not None
        if bare:
            body = self._repeat("call", self._opener)
        elif form.listed:
            body = f'{_BLANK} "[" {self._repeat("call", _quoted(", "))} "]"'
        elif form.closer:
            one = f"{_BLANK} call {_BLANK} {self._literal(form.closer)}"
            body = self._repeat(one, f"{_BLANK} {self._opener}")
        else:
            body = self._repeat("call", _quoted("; "))
        options = [self._call(name, f"arguments_{i}", bare) for i, name in enumerate(schemas)]
        arguments = _argument_rules(list(schemas.values()))
        return [f"calls: {body}", f"call: {' | '.join(options)}", *arguments]

    def _call(self, name: str, arguments: str, bare: bool) -> str:
        if bare:
            return f"{_quoted(name)} {self._literal(self._form.infixes[-1])} {arguments}"
        head = f'{{"name": {_quoted(name)}, "{self._form.arguments_key}": '
        return f'{_quoted(head)} {arguments} "}}"'

    def _repeat(self, one: str, separator: str) -> str:
        return f"{one} ({separator} {one})*" if self._several else one

    def _literal(self, marker: str) -> str:
        return lark_literal(marker, self._tokenizer)


def _argument_rules(schemas: Sequence[dict[str, Any]]) -> list[str]:
    return [f"arguments_{index}: {lark_json(schema)}" for index, schema in enumerate(schemas)]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
