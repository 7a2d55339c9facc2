"""The one path of a chat, whichever API it came by: its prompt, its grammar and its parser."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TypeVar

from octavo_core.api.call import Chat
from octavo_core.chat.conversation import render
from octavo_core.chat.reply.format import ReplyFormat
from octavo_core.chat.reply.known_formats import PLAIN_JSON
from octavo_core.chat.reply.processor import ReplyProcessor
from octavo_core.chat.reply.writer import write_calls
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.text.placeholders import Placeholders
from octavo_core.text.tokenizer import Tokenizer

T = TypeVar("T")


class ChatProcessor:
    """Validates a chat and renders it, each once. `ReplyProcessor` explains the arguments."""

    def __init__(
        self,
        chat: Chat,
        tokenizer: Tokenizer,
        form: ReplyFormat,
        is_structured: bool = False,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`placeholders` are the model's, if it takes images."""
        self._tokenizer = tokenizer
        self._conversation = validate_chat(chat)
        self._format = form
        self._is_structured = is_structured
        write = partial(write_calls, (form.calls or PLAIN_JSON.calls)[0])
        run = partial(render, self._conversation, tokenizer.template, write)
        self._images = self._conversation.images
        self.control_tokens = tokenizer.control_tokens  # those whose marks are in the prompt
        if self._images:
            if placeholders is None:
                raise InvalidRequest(self._images[0].field, "is an image; this model takes none")
            self.control_tokens = placeholders.control_tokens
            rendered = run(self.control_tokens, placeholders)
        else:
            rendered = run(self.control_tokens)
            if placeholders and placeholders.reserved.search(rendered.prompt):  # which is rare
                self.control_tokens = placeholders.control_tokens
                rendered = run(self.control_tokens)
        self.prompt, self.ignored_fields = rendered.prompt, rendered.ignored_fields
        self._shown_images = rendered.images
        self.add_special_tokens = chat.add_special_tokens

    def in_prompt_order(self, values: Sequence[T]) -> list[T]:
        """From one value for each image in the messages, one for each placeholder in the prompt."""
        by_image = dict(zip(self._images, values, strict=True))
        return [by_image[image] for image in self._shown_images]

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
