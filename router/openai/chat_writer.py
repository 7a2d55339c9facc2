"""Writes one choice of a chat reply."""

import uuid

from octavo_core.api.call import Delta
from octavo_core.chat.conversation import SHORT_ID_CHARS
from octavo_core.chat.parser import CallPiece, MessageParser
from router.openai.job import add_extras
from router.openai.logprobs import TokenFormatter, chat_logprobs
from router.openai.requests import ChatRequest, NamedTool
from router.openai.schemas import AssistantMessage, AssistantToolCall, ChatChoice


class ChatWriter:
    def __init__(
        self,
        index: int,
        request: ChatRequest,
        parser: MessageParser | None,  # None if the reply can only be content
        formatter: TokenFormatter,
        *,
        echo: str = "",
        short_ids: bool = False,
    ) -> None:
        self._index = index
        self._request = request
        self._parser = parser
        self._formatter = formatter
        self._echo = echo
        self._short_ids = short_ids
        self._has_body = False  # content or a call has been written

    def opening(self) -> ChatChoice:
        """The role has a chunk of its own, as with OpenAI: some clients read no text from it."""
        message: AssistantMessage = {"role": "assistant", "content": None if self._parser else ""}
        return {"index": self._index, "delta": message, "logprobs": None, "finish_reason": None}

    def write(self, delta: Delta) -> ChatChoice | None:
        message = self._message(delta)
        request = self._request
        if not (message or delta.finish_reason or request.logprobs or request.return_token_ids):
            return None
        choice = self._choice(delta)
        choice["delta"] = message
        return choice

    def whole(self, delta: Delta) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": None, **self._message(delta)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        choice = self._choice(delta)
        choice["message"] = message
        return choice

    def _choice(self, delta: Delta) -> ChatChoice:
        request, parser = self._request, self._parser
        choice: ChatChoice = {
            "index": self._index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if request.logprobs:
            choice["logprobs"] = chat_logprobs(
                delta.logprobs, request.top_logprobs, self._formatter
            )
        # A client runs the calls when it reads "tool_calls", so it is never said of a broken one.
        # For a named function, OpenAI and vLLM say "stop".
        called = parser and parser.calls_completed == parser.calls_begun > 0
        if (
            called
            and delta.finish_reason == "stop"
            and not isinstance(request.tool_choice, NamedTool)
        ):
            choice["finish_reason"] = "tool_calls"
        add_extras(choice, delta, request)
        return choice

    def _message(self, delta: Delta) -> AssistantMessage:
        message: AssistantMessage = {}
        if self._parser:
            self._add_parsed(message, self._parser, delta)
        else:
            message["content"] = delta.text
        if self._echo:
            message["content"], self._echo = self._echo + (message.get("content") or ""), ""
        return message

    def _add_parsed(self, message: AssistantMessage, parser: MessageParser, delta: Delta) -> None:
        last = delta.finish_reason is not None
        parsed = parser.feed(delta.text, last=last)
        if parsed.reasoning and self._request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = "".join(parsed.reasoning)
        several = self._request.parallel_tool_calls
        if calls := [self._call(piece) for piece in parsed.calls if several or piece.index == 0]:
            message["tool_calls"] = calls
        self._has_body |= bool(calls or parsed.content)
        # Content is null only beside a call.
        if parsed.content or (last and not self._has_body):
            message["content"] = "".join(parsed.content)

    def _call(self, piece: CallPiece) -> AssistantToolCall:
        arguments = "".join(piece.arguments)
        if not piece.name:
            return {"index": piece.index, "function": {"arguments": arguments}}
        unique = uuid.uuid4().hex
        return {
            "index": piece.index,
            "id": unique[:SHORT_ID_CHARS] if self._short_ids else f"call_{unique}",
            "type": "function",
            "function": {"name": piece.name, "arguments": arguments},
        }
