"""The JSON that goes out of /v1/messages."""

from typing import Any, Literal

from typing_extensions import TypedDict  # pydantic cannot read Python 3.11's own

from octavo_core.api.call import Receipt

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int  # without those read from the cache
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageReply(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    receipt: Receipt | None


class TokenCount(TypedDict):
    input_tokens: int


class MessageErrorDetail(TypedDict):
    type: str
    message: str


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail
