"""Writes one choice of a chat reply."""

from octavo_core.api.call import Delta
from octavo_core.api.events import ToolCall
from octavo_core.frontend.input_processor import Prepared
from router.openai.custom_tools import custom_input
from router.openai.encoder import add_extras
from router.openai.logprobs import TokenFormatter, chat_logprobs
from router.openai.messages import TextPart
from router.openai.requests import ChatRequest
from router.openai.schemas import AssistantMessage, AssistantToolCall, CalledCustomTool, ChatChoice

# Every key of an unstreamed message. A client written against vLLM reads them without looking.
_NULL_MESSAGE: AssistantMessage = {
    "role": "assistant",
    "content": None,
    "refusal": None,
    "annotations": None,
    "audio": None,
    "function_call": None,
    "reasoning": None,
    "reasoning_content": None,
}


class ChatWriter:
    def __init__(self, index: int, request: ChatRequest, prepared: Prepared) -> None:
        self._index = index
        self._request = request
        self._parsed = prepared.new_parser is not None
        self._formatter = TokenFormatter(prepared.tokenizer, request.return_tokens_as_token_ids)
        self._echo = _echo(request)
        self._has_body = False  # content or a call has been written
        self._calls_begun = self._calls_completed = 0
        self._custom_names = {tool.custom.name for tool in request.tools if tool.type == "custom"}
        self._custom_call: list[ToolCall] = []  # its pieces, until its input can be read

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
        message: AssistantMessage = _NULL_MESSAGE | self._message(delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        choice = self._choice(delta)
        choice["message"] = message
        choice.setdefault("token_ids", None)
        return choice

    def _choice(self, delta: Delta) -> ChatChoice:
        request = self._request
        choice: ChatChoice = {
            "index": self._index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if request.logprobs:
            top = len(request.logprob_token_ids or ()) or request.top_logprobs
            choice["logprobs"] = chat_logprobs(delta.logprobs, top, self._formatter)
        # A client runs the calls when it reads "tool_calls", so it is never said of a broken one.
        # For a named function, OpenAI and vLLM say "stop".
        called = delta.finish_reason == "stop" and self._calls_completed == self._calls_begun > 0
        asked = request.tool_choice
        if called and (isinstance(asked, str) or asked.type == "allowed_tools"):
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
            self._calls_begun = calls[-1].index + 1
            self._calls_completed += sum(call.complete for call in calls)
        if (calls or self._custom_call) and (written := self._calls(calls, delta)):
            message["tool_calls"] = written
        content = delta.content
        self._has_body |= bool(calls or content)
        # Content is null only beside a call.
        if content or (delta.finish_reason and not self._has_body):
            message["content"] = content

    def _calls(self, pieces: list[ToolCall], delta: Delta) -> list[AssistantToolCall]:
        written = []
        for piece in pieces:
            if self._custom_call and piece.name:  # the next call, so that one was left unfinished
                written.append(self._take_custom_call())
            if not (self._custom_call or piece.name in self._custom_names):
                written.append(_call(piece))
                continue
            self._custom_call.append(piece)
            if piece.complete:
                written.append(self._take_custom_call())
        if self._custom_call and delta.finish_reason:
            written.append(self._take_custom_call())
        return written

    def _take_custom_call(self) -> AssistantToolCall:
        pieces, self._custom_call = self._custom_call, []
        first, text = pieces[0], custom_input("".join(piece.arguments for piece in pieces))
        custom: CalledCustomTool = {"name": first.name, "input": text}
        return {"index": first.index, "id": first.id, "type": "custom", "custom": custom}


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
    texts = (part.text if isinstance(part, TextPart) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))
