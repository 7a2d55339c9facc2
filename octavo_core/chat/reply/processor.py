"""What one chat asks of its reply: the grammar that holds it, and the parser that reads it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from octavo_core.api.call import Chat, NamedTool
from octavo_core.api.limits import MAX_TOOLS
from octavo_core.api.sampling_params import SamplingParams, grammar_field
from octavo_core.chat.messages import Conversation, Tool
from octavo_core.chat.reply.argument_grammar import unenforceable
from octavo_core.chat.reply.format import ReplyFormat
from octavo_core.chat.reply.known_formats import MISTRAL, PLAIN_JSON, THINK
from octavo_core.chat.reply.parser import MessageParser
from octavo_core.chat.reply.pattern import NAME, can_fill
from octavo_core.chat.reply.reasoning import frame, reasoning_mode
from octavo_core.chat.reply.schema import Schema
from octavo_core.chat.reply.tool_grammar import ToolGrammar
from octavo_core.errors import InvalidRequest
from octavo_core.structured.json_schema import ANY_OBJECT, enforceable_schema
from octavo_core.text.tokenizer import Tokenizer

ParserFactory = Callable[[], MessageParser]

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class ReplyGrammar(NamedTuple):
    params: SamplingParams  # the caller's, with the tools' grammar as their only one
    field: str  # what a fault in the grammar is blamed on
    dropped: tuple[str, ...]  # the keywords of tools' schemas that it leaves unenforced


def may_need_grammar(chat: Chat) -> bool:
    """Whether the tools alone ask for a grammar. It is cheap enough to ask before validation."""
    if chat.tool_choice != "auto":
        return chat.tool_choice not in (None, "none")
    functions = (tool.get("function") for tool in chat.tools[:MAX_TOOLS])
    return any(isinstance(each, Mapping) and each.get("strict") for each in functions)


class ReplyProcessor:
    """`form` is the model's. `begun` is the start of the reply, if the caller has written it.

    With `is_structured`, the caller has a grammar for the answer, in which markers are only text.
    """

    def __init__(
        self,
        form: ReplyFormat,
        conversation: Conversation,
        tokenizer: Tokenizer,
        prompt: str,
        begun: str,
        *,
        is_structured: bool,
    ) -> None:
        self._conversation = conversation
        self._tokenizer = tokenizer
        self._is_begun = bool(begun.strip())
        self._is_forced = conversation.tool_choice not in (None, "auto", "none")
        if not form.reasoning and reasoning_mode(THINK, prompt, begun) == "open":
            form = replace(form, reasoning=THINK)
        self._mode = reasoning_mode(form.reasoning, prompt, begun)
        if is_structured:
            reasoning = form.reasoning and replace(form.reasoning, anywhere=False)
            form = replace(form, reasoning=reasoning, separators=())
        if self._mode == "never" and form.reasoning and not form.reasoning.anywhere:
            form = replace(form, reasoning=None)
        self._format = self._with_calls(form)
        self._enforced: dict[str, Schema] = {}

    @property
    def marker_ids(self) -> frozenset[int | None]:
        """The special tokens that the reply's text must keep for the parser."""
        return _marker_ids(self._format, self._tokenizer)

    def frame(self) -> str:
        """What a grammar allows around its answer; see `build_grammar`."""
        form = self._format
        if self._is_forced or self._is_begun:
            form = replace(form, openings=())
        return frame(form, self._mode, self._tokenizer)

    def tool_grammar(self, params: SamplingParams, has_failed: bool = False) -> ReplyGrammar | None:
        """The grammar that takes the place of the caller's own, if the tools need one.

        With `has_failed`, the first one did not compile, and the schemas are searched for why.
        """
        choice, tools = self._conversation.tool_choice, self._callable_tools()
        if not self._format.calls or choice is None:
            return None
        # Frameworks send a response format with every turn, also with those that must call a tool.
        if (answer := grammar_field(params)) and answer != "json_schema":
            raise InvalidRequest(answer, "cannot be combined with tools")
        if not (self._is_forced or answer or any(tool.strict for tool in tools)):
            return None
        dropped = tuple(keyword for tool in tools for keyword in self._enforce(tool, has_failed))
        several = self._conversation.parallel_tool_calls and not isinstance(choice, NamedTool)
        schemas = {tool.name: self._enforced.get(tool.name, Schema({})) for tool in tools}
        grammar, field = ToolGrammar(self._format, schemas, self._tokenizer, several), "tools"
        if self._is_forced:
            source = grammar.only_calls()
        elif isinstance(params.json_schema, Mapping):
            source, field = grammar.calls_or_json(params.json_schema), "tools or json_schema"
        else:
            source = grammar.calls_or_text()
        return ReplyGrammar(replace(params, json_schema=None, lark_grammar=source), field, dropped)

    @cached_property
    def new_parser(self) -> ParserFactory | None:
        """Makes the parser of one choice, once any grammar is made. None if all is content."""
        if not any(self._format.patterns()):
            return None
        schemas = {tool.name: Schema(tool.parameters) for tool in self._conversation.tools}
        return partial(
            MessageParser,
            self._format,
            schemas | self._enforced,
            is_thinking=self._mode == "open",
            is_begun=self._is_begun,
            parallel=self._conversation.parallel_tool_calls,
            short_ids=MISTRAL.calls[0] in self._format.calls,
        )

    def _with_calls(self, form: ReplyFormat) -> ReplyFormat:
        """The format with the calls that this reply may have."""
        if not self._conversation.tools:
            if self._is_forced:
                raise InvalidRequest("tool_choice", "asks for a call, but no tools are given")
            return replace(form, calls=())
        if not form.calls and self._conversation.tool_choice == "auto":
            reason = (
                '"auto" needs a format of tool calls that Octavo can read, and it can work out '
                'none from this model\'s chat template; name a function, or use "required"'
            )
            raise InvalidRequest("tool_choice", reason)
        if not form.calls:
            return form | PLAIN_JSON if self._is_forced else form
        syntax = form.calls[0]
        for tool in () if syntax.objects else self._conversation.tools:
            if not can_fill(syntax.first, NAME, tool.name):
                reason = "this model's calls can only name a tool with letters, digits, _, - and ."
                raise InvalidRequest(f"{tool.field}.name", reason)
        return form

    def _callable_tools(self) -> tuple[Tool, ...]:
        choice, tools = self._conversation.tool_choice, self._conversation.tools
        if isinstance(choice, NamedTool):
            tools = tuple(each for each in tools if each.name == choice.name)[:1]
            if not tools:
                raise InvalidRequest("tool_choice", "names a function that is not among the tools")
        return tools

    def _enforce(self, tool: Tool, has_failed: bool) -> list[str]:
        """Notes the schema that the grammar holds a tool to, and returns what that leaves out.

        Under "auto", JSON arguments are free unless the tool is strict. Others need their schema
        even to be well formed.
        """
        keyed = self._format.calls[0].keyed
        if not (tool.strict or self._is_forced or keyed):
            return []
        field = f"{tool.field}.parameters"
        given = {**ANY_OBJECT, **tool.parameters} if tool.parameters else _NO_ARGUMENTS
        try:
            node, dropped = enforceable_schema(
                field, given, strict=tool.strict, has_failed=has_failed
            )
            node = ANY_OBJECT | node  # its own `type` may have been a mistake, such as "dict"
            self._enforced[tool.name] = schema = Schema(node, is_enforced=True)
            paths = unenforceable(keyed, schema) if keyed else []
            if paths and tool.strict:
                reason = "cannot be enforced in this model's format of calls"
                raise InvalidRequest(f"{field}.{paths[0]}", reason)
        except InvalidRequest as error:
            raise InvalidRequest(error.field, f"{error.reason} (tool {tool.name[:64]})") from None
        return [*dropped, *(f"{field}.{path}" for path in paths)]


@lru_cache(maxsize=32)
def _marker_ids(form: ReplyFormat, tokenizer: Tokenizer) -> frozenset[int | None]:
    return frozenset(tokenizer.special_ids_in("\n".join(form.patterns())))
