"""The one path of a chat, whichever API it came by: its prompt, its grammar and its parser."""

from collections.abc import Callable
from functools import cached_property, partial

from octavo_core.api.call import Chat
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.chat.conversation import render
from octavo_core.chat.parser import MessageParser
from octavo_core.chat.template_probe import capabilities_of
from octavo_core.chat.tool_formats import PLAIN_JSON, ThinkTags, ToolFormat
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
        self._capabilities = capabilities_of(tokenizer.template, tool_call_parser)
        self.prompt = render(self._conversation, tokenizer.template, self._capabilities)
        self.add_special_tokens = chat.add_special_tokens
        self.ignored_fields: tuple[str, ...] = ()  # settings that have no effect on this model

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
        choice, known = self._conversation.tool_choice, self._capabilities.format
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
