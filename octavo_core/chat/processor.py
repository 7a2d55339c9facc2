"""The one path of a chat, whichever API it came by: its prompt, its grammar and its parser."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.chat.conversation import render
from octavo_core.chat.parser import MessageParser
from octavo_core.chat.template_probe import shows_tools
from octavo_core.chat.tool_formats import (
    HERMES,
    PLAIN_JSON,
    TOOL_FORMATS,
    ThinkTags,
    ToolFormat,
    tool_format_of,
)
from octavo_core.chat.tool_grammar import ToolGrammar, tool_grammar
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.text.thinking import THINK_CLOSE, THINK_OPEN, ReasoningMode
from octavo_core.text.tokenizer import Tokenizer

ParserFactory = Callable[[], MessageParser]


class ChatProcessor:
    """Validates a chat and renders it, each once. `tool_call_parser` is the flag's value."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer, tool_call_parser: str) -> None:
        self._tokenizer = tokenizer
        self._conversation = validate_chat(chat)
        self._format = _call_format(tokenizer, tool_call_parser)
        write_calls = partial(_calls_as_text, form=self._format or PLAIN_JSON)
        self.prompt, self.ignored_fields = render(
            self._conversation, tokenizer.template, write_calls, tokenizer.control_tokens
        )
        self.add_special_tokens = chat.add_special_tokens

    @property
    def continued_text(self) -> str:
        """The start of the reply, if the caller has written it."""
        conversation = self._conversation
        return conversation.messages[-1].text if conversation.continue_final_message else ""

    @property
    def markers(self) -> frozenset[str]:
        """What the reply's text must keep even if it is a special token."""
        return self._tool_format.markers if self._tool_format else frozenset()

    def grammar(self, params: SamplingParams) -> ToolGrammar | None:
        """The grammar that takes the place of the caller's own, if the tools need one."""
        if self._tool_format is None or self._conversation.tool_choice is None:
            return None
        return tool_grammar(self._conversation, params, self._tool_format, self._tokenizer)

    def parser_factory(self, mode: ReasoningMode) -> ParserFactory | None:
        """Makes the parser of one choice. None if the reply can only be content."""
        if mode == "never" and self._tool_format is None:
            return None
        tags = ThinkTags("" if mode == "open" else THINK_OPEN, THINK_CLOSE)
        return partial(
            MessageParser,
            None if mode == "never" else tags,
            self._tool_format,
            frozenset(tool.name for tool in self._conversation.tools),
            parallel=self._conversation.parallel_tool_calls,
        )

    @cached_property
    def _tool_format(self) -> ToolFormat | None:
        """How the reply's calls are written, if it may have any that can be read."""
        choice, known = self._conversation.tool_choice, self._format
        forced = choice not in (None, "auto", "none")
        if not self._conversation.tools:
            if forced:
                raise InvalidRequest("tool_choice", "asks for a call, but no tools are given")
            return None
        if known is None and choice == "auto":
            reason = (
                '"auto" needs a format of tool calls that Octavo can read, and this model\'s '
                'template teaches none; name a function, use "required", or set --tool-call-parser'
            )
            raise InvalidRequest("tool_choice", reason)
        return known or (PLAIN_JSON if forced else None)


@lru_cache(maxsize=16)
def _call_format(tokenizer: Tokenizer, tool_call_parser: str) -> ToolFormat | None:
    """None if the template teaches one that we cannot read."""
    template = tokenizer.template
    taught = tool_format_of(template.source(with_tools=True) or "")
    # A model that is told of its tools by us is also told by us how to call them.
    return (
        TOOL_FORMATS.get(tool_call_parser) or taught or (None if shows_tools(template) else HERMES)
    )


def _calls_as_text(calls: Sequence[tuple[str, Any]], form: ToolFormat) -> str:
    opener = form.openers[0] if form.openers else ""
    objects = [
        json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
        for name, arguments in calls
    ]
    if form.listed:
        return f"{opener}[{', '.join(objects)}]"
    if form.unmarked:
        return "; ".join(objects)
    return "\n".join(f"{opener}{each}{form.closer}" for each in objects)
