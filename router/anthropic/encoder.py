"""Writes a reply as the content blocks of a message, or as the events that build them."""

import json
import uuid

from pydantic_core import from_json

from octavo_core.api.call import Delta, Usage
from octavo_core.api.events import Content, Reasoning, ToolCall
from octavo_core.frontend.input_processor import Prepared
from router.anthropic.errors import error_body
from router.anthropic.requests import MessagesRequest
from router.anthropic.schemas import ContentBlock, MessageReply, MessageUsage, StopReason
from router.api.blocks import Block, BlockEncoder
from router.api.endpoint import sse_event
from router.api.schema import JsonObject

_PING = sse_event({"type": "ping"}, b"ping")


class MessagesEncoder(BlockEncoder):
    def __init__(self, request: MessagesRequest, request_id: str) -> None:
        thinking = request.thinking
        hidden = thinking and (thinking.type == "disabled" or thinking.display == "omitted")
        super().__init__(show_reasoning=not hidden)
        self._request_id = request_id
        self._max_tokens = request.max_tokens
        self._eager_tools = {tool.name for tool in request.tools if tool.eager_input_streaming}

    def begin(self, prepared: Prepared) -> bytes:
        self._context = prepared.model_spec.max_model_len
        self._message: MessageReply = {
            "id": self._request_id,
            "type": "message",
            "role": "assistant",
            "model": prepared.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(len(prepared.prompt), 0, 0), 0),
            "receipt": None,
        }
        return self._event("message_start", message=self._message)

    def start_block(self, block: Block) -> bytes:
        empty = _content_block(block, "")
        return self._event("content_block_start", index=block.index, content_block=empty)

    def extend_block(self, block: Block, piece: str) -> bytes:
        match block.first:
            case Content():
                return self._delta(block, type="text_delta", text=piece)
            case Reasoning():
                return self._delta(block, type="thinking_delta", thinking=piece)
            case call if call.name in self._eager_tools:
                return self._delta(block, type="input_json_delta", partial_json=piece)
        # The SDKs fail on input that is not JSON, so it waits until it has been read.
        return _PING

    def finish_block(self, block: Block) -> bytes:
        content, last = _content_block(block, block.text), b""
        if content["type"] == "thinking":
            # It proves nothing, but clients send back only the thinking that has one.
            content["signature"] = uuid.uuid4().hex
            last = self._delta(block, type="signature_delta", signature=content["signature"])
        elif content["type"] == "tool_use" and content["name"] not in self._eager_tools:
            written = json.dumps(content["input"], ensure_ascii=False)
            last = self._delta(block, type="input_json_delta", partial_json=written)
        self._message["content"].append(content)
        return last + self._event("content_block_stop", index=block.index)

    def end(self, last: Delta, usage: Usage, reasoning_tokens: int) -> bytes:
        message = self._message
        reason = message["stop_reason"] = self._stop_reason(last, usage)
        message["stop_sequence"] = str(last.stop_reason) if reason == "stop_sequence" else None
        message["usage"] = _usage(usage, reasoning_tokens)
        message["receipt"] = last.receipt
        stop = {"stop_reason": reason, "stop_sequence": message["stop_sequence"]}
        ending = self._event(
            "message_delta", delta=stop, usage=message["usage"], receipt=last.receipt
        )
        return ending + self._event("message_stop")

    def error(self, error: Exception) -> bytes:
        return sse_event(error_body(error), b"error")

    def reply(self) -> MessageReply:
        return self._message

    def _stop_reason(self, last: Delta, usage: Usage) -> StopReason:
        if last.finish_reason == "length":
            full = usage.prompt_tokens + usage.completion_tokens == self._context
            early = full and usage.completion_tokens != self._max_tokens
            return "model_context_window_exceeded" if early else "max_tokens"
        # A client runs the calls when it reads "tool_use", so it is never said of a broken one.
        calls = [block.complete for block in self.blocks if isinstance(block.first, ToolCall)]
        if calls and all(calls):
            return "tool_use"
        return "stop_sequence" if isinstance(last.stop_reason, str) else "end_turn"

    def _delta(self, block: Block, **delta: str) -> bytes:
        return self._event("content_block_delta", index=block.index, delta=delta)

    def _event(self, name: str, **fields: object) -> bytes:
        return sse_event({"type": name, **fields}, name.encode()) if self.streaming else b""


def _content_block(block: Block, text: str) -> ContentBlock:
    match block.first:
        case ToolCall(id=call_id, name=name):
            arguments = _input(text, complete=block.complete) if text else {}
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case Reasoning():
            return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _input(arguments: str, *, complete: bool) -> JsonObject:
    """A call that was cut off keeps its finished values. What is no JSON object is kept as text."""
    try:
        parsed = from_json(arguments, allow_partial=not complete)
        json.dumps(parsed, allow_nan=False)  # 1e999 can be read, but not written
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": arguments}


def _usage(usage: Usage, reasoning_tokens: int) -> MessageUsage:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": reasoning_tokens},
    }
