"""Writes a reply as the items of a response, or as the typed events that build them."""

import time
import uuid
from collections.abc import Sequence
from itertools import count
from typing import cast

from octavo_core.api import checks, limits
from octavo_core.api.call import Delta, Usage
from octavo_core.api.events import Content, Reasoning, ToolCall
from octavo_core.errors import Overloaded
from octavo_core.frontend.input_processor import Prepared
from router.api.blocks import Block, BlockEncoder
from router.api.endpoint import sse_event
from router.api.schema import JsonObject
from router.openai.custom_tools import custom_input
from router.openai.errors import error_body
from router.openai.responses.requests import ResponsesRequest
from router.openai.responses.schemas import (
    ItemStatus,
    OutputCall,
    OutputItem,
    OutputText,
    ReasoningText,
    RequestEcho,
    Response,
    ResponseUsage,
)
from router.openai.responses.tools import OfferedTool

_ID_PREFIXES = {Content: "msg", Reasoning: "rs", ToolCall: "fc"}


class ResponsesEncoder(BlockEncoder):
    def __init__(
        self, request: ResponsesRequest, request_id: str, tools: Sequence[OfferedTool]
    ) -> None:
        super().__init__(show_reasoning=request.include_reasoning)
        self._tools = {tool.name: tool for tool in tools}
        self._echo = _echo(request)
        self._request_id = request_id
        self._numbers = count()
        self._item_id = ""  # of the block that is being written

    def begin(self, prepared: Prepared) -> bytes:
        sampling = prepared.requests[0].sampling
        self._response: Response = {
            "id": self._request_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": prepared.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "previous_response_id": None,
            "background": False,
            "store": False,
            "receipt": None,
            **self._echo,
        }
        return self._about_response("created") + self._about_response("in_progress")

    def start_block(self, block: Block) -> bytes:
        self._item_id = f"{_ID_PREFIXES[type(block.first)]}_{uuid.uuid4().hex}"
        item = self._item(block, "in_progress")
        added = self._event("output_item.added", output_index=block.index, item=item)
        if isinstance(block.first, ToolCall):
            return added
        return added + self._about_part("content_part.added", block, part=_part(block))

    def extend_block(self, block: Block, piece: str) -> bytes:
        match block.first:
            case Content():
                return self._about_part("output_text.delta", block, delta=piece, logprobs=())
            case Reasoning():
                return self._about_part("reasoning_text.delta", block, delta=piece)
            case call if self._is_custom(call):  # its input can be read only as a whole
                return b""
        return self._about_item("function_call_arguments.delta", block, delta=piece)

    def finish_block(self, block: Block) -> bytes:
        item = self._item(block, "completed" if block.complete else "incomplete")
        self._response["output"].append(item)
        ending = self._finish_content(block)
        return ending + self._event("output_item.done", output_index=block.index, item=item)

    def end(self, last: Delta, usage: Usage, reasoning_tokens: int) -> bytes:
        response = self._response
        response["usage"] = _usage(usage, reasoning_tokens)
        response["receipt"] = last.receipt
        if last.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["status"], response["completed_at"] = "completed", int(time.time())
        return self._about_response(response["status"])

    def error(self, error: Exception) -> bytes:
        # The SDK's type has the fields at the top, but it raises only if they are under "error".
        body = error_body(error)
        event = {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}
        self._response["status"] = "failed"
        self._response["error"] = {
            "code": "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error",
            "message": body["error"]["message"],
        }
        return sse_event(event, b"error") + self._about_response("failed")

    def reply(self) -> Response:
        return self._response

    def _finish_content(self, block: Block) -> bytes:
        first, text = block.first, block.text
        if isinstance(first, ToolCall):
            if not self._is_custom(first):
                return self._about_item("function_call_arguments.done", block, arguments=text)
            text = custom_input(text)
            whole = self._about_item("custom_tool_call_input.delta", block, delta=text)
            return whole + self._about_item("custom_tool_call_input.done", block, input=text)
        if isinstance(first, Content):
            done = self._about_part("output_text.done", block, text=text, logprobs=())
        else:
            done = self._about_part("reasoning_text.done", block, text=text)
        return done + self._about_part("content_part.done", block, part=_part(block))

    def _item(self, block: Block, status: ItemStatus) -> OutputItem:
        """An item that is in progress has no content yet."""
        if isinstance(block.first, ToolCall):
            return self._call(block.first, block.text, status)
        item: JsonObject = {"id": self._item_id, "status": status}
        if isinstance(block.first, Content):
            item |= {"type": "message", "role": "assistant"}
        else:
            item |= {"type": "reasoning", "summary": []}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        return cast(OutputItem, item)

    def _call(self, call: ToolCall, arguments: str, status: ItemStatus) -> OutputCall:
        item: OutputCall = {
            "type": "function_call",
            "id": self._item_id,
            "status": status,
            "call_id": call.id,
            "name": call.name,
        }
        if (tool := self._tools.get(call.name)) and tool.namespace:
            item["namespace"], item["name"] = tool.namespace.name, tool.spec.name
        if self._is_custom(call):
            item["type"], item["input"] = "custom_tool_call", custom_input(arguments)
        else:
            item["arguments"] = arguments
        return item

    def _is_custom(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].spec.type == "custom"

    def _about_response(self, kind: str) -> bytes:
        return self._event(kind, response=self._response)

    def _about_item(self, kind: str, block: Block, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item_id, output_index=block.index, **fields)

    def _about_part(self, kind: str, block: Block, **fields: object) -> bytes:
        return self._event(
            kind, item_id=self._item_id, output_index=block.index, content_index=0, **fields
        )

    def _event(self, kind: str, **fields: object) -> bytes:
        if not self.streaming:
            return b""
        name = fields["type"] = f"response.{kind}"
        fields["sequence_number"] = next(self._numbers)
        return sse_event(fields, name.encode())


def _part(block: Block) -> OutputText | ReasoningText:
    if isinstance(block.first, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _echo(request: ResponsesRequest) -> RequestEcho:
    """A stream writes it three times, and no other limit covers a part that no prompt holds."""
    echo = request.model_dump(include=set(RequestEcho.__annotations__), by_alias=True)
    for name, value in echo.items():
        checks.JsonCopier(limits.MAX_PROMPT_CHARS).copy(name, value)
    return cast(RequestEcho, echo)


def _usage(usage: Usage, reasoning_tokens: int) -> ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
