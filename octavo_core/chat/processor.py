"""The one path of a chat, whichever API it came by: its prompt, its grammar and its parser."""

from functools import cached_property, partial

from octavo_core.api.call import Chat
from octavo_core.chat.conversation import render
from octavo_core.chat.reply.format import ReplyFormat
from octavo_core.chat.reply.known_formats import PLAIN_JSON
from octavo_core.chat.reply.processor import ReplyProcessor
from octavo_core.chat.reply.writer import write_calls
from octavo_core.chat.validation import validate_chat
from octavo_core.text.tokenizer import Tokenizer


class ChatProcessor:
    """Validates a chat and renders it, each once. `ReplyProcessor` explains the arguments."""

    def __init__(
        self, chat: Chat, tokenizer: Tokenizer, form: ReplyFormat, is_structured: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._conversation = validate_chat(chat)
        self._format = form
        self._is_structured = is_structured
        write = partial(write_calls, (form.calls or PLAIN_JSON.calls)[0])
        self.prompt, self.ignored_fields = render(
            self._conversation, tokenizer.template, write, tokenizer.control_tokens
        )
        self.add_special_tokens = chat.add_special_tokens

    @property
    def continued_text(self) -> str:
        """The start of the reply, if the caller has written it."""
        conversation = self._conversation
        return conversation.messages[-1].text if conversation.continue_final_message else ""

    @cached_property
    def reply(self) -> ReplyProcessor:
        return ReplyProcessor(
            self._format,
            self._conversation,
            self._tokenizer,
            self.prompt,
            self.continued_text,
            is_structured=self._is_structured,
        )
