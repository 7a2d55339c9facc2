"""Writes one choice of a chat reply."""

from octavo_core.api.call import Delta
from octavo_core.api.events import ToolCall
from octavo_core.frontend.input_processor import Prepared
from router.openai.encoder import add_extras
from router.openai.logprobs import TokenFormatter, chat_logprobs
from router.openai.requests import ChatRequest, NamedTool
from router.openai.schemas import AssistantMessage, AssistantToolCall, ChatChoice


class ChatWriter:
    def __init__(self, index: int, request: ChatRequest, prepared: Prepared) -> None:
        self._index = index
        self._request = request
        self._parsed = prepared.new_parser is not None
        self._formatter = TokenFormatter(prepared.tokenizer, request.return_tokens_as_token_ids)
        self._echo = _echo(request)
        self._has_body = False  # content or a call has been written
        self._calls_begun = self._calls_completed = 0

    def opening(self) -> ChatChoice:
        """The role has a chunk of its own, as with OpenAI: some clients read no text from it."""
        message: AssistantMessage = {"role": "assistant", "content": None if self._parsed else ""}
        return {"index": self._index, "delta": message, "logprobs": None, "finish_reason": None}

    def write(self, delta: Delta) -> ChatChoice | None:
        message = self._message(delta)
        request = self._request
        if not (message or delta.finish_reason or request.logprobs or request.return_token_ids):
            return None
        choice = self._choice(delta)
        choice["delta"] = message
        return choice

    def complete(self, delta: Delta) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": None, **self._message(delta)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        choice = self._choice(delta)
        choice["message"] = message
        return choice

    def _choice(self, delta: Delta) -> ChatChoice:
        request = self._request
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
        called = delta.finish_reason == "stop" and self._calls_completed == self._calls_begun > 0
        if called and not isinstance(request.tool_choice, NamedTool):
            choice["finish_reason"] = "tool_calls"
        add_extras(choice, delta, request)
        return choice

    def _message(self, delta: Delta) -> AssistantMessage:
        message: AssistantMessage = {}
        if self._parsed:
            self._add_parsed(message, delta)
        else:
            message["content"] = delta.text
        if self._echo:
            message["content"], self._echo = self._echo + (message.get("content") or ""), ""
        return message

    def _add_parsed(self, message: AssistantMessage, delta: Delta) -> None:
        if self._request.include_reasoning and (reasoning := delta.reasoning):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := delta.tool_calls:
            message["tool_calls"] = list(map(_call, calls))
            self._calls_begun = calls[-1].index + 1
            self._calls_completed += sum(call.complete for call in calls)
        content = delta.content
        self._has_body |= bool(calls or content)
        # Content is null only beside a call.
        if content or (delta.finish_reason and not self._has_body):
            message["content"] = content


def _call(piece: ToolCall) -> AssistantToolCall:
    if not piece.name:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": piece.id,
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }


def _echo(request: ChatRequest) -> str:
    last = request.messages[-1]
    if not request.echo or last.role != "assistant":
        return ""
    parts = [last.content] if isinstance(last.content, str) else last.content
    return "\n".join(part if isinstance(part, str) else part.text for part in parts)
