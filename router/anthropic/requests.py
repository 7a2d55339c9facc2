"""The JSON that comes in to /v1/messages."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from router.api.generation import ModelRequest, SingleReplyFields, Texts
from router.api.schema import (
    BY_TYPE,
    NO_MEDIA,
    NO_OTHER_MEDIA,
    UNSUPPORTED,
    Fields,
    JsonObject,
    tagged,
)


class Cacheable(Fields):
    ignored = frozenset({"cache_control"})  # Octavo caches every prefix


class TextBlockParam(Cacheable):
    ignored = Cacheable.ignored | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


TextBlocks = Annotated[
    list[Annotated[TextBlockParam, tagged("text"), NO_MEDIA]], Field(fail_fast=True)
]


class Base64ImageSource(Fields):
    ignored = frozenset({"media_type"})  # the file itself says what it is

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return self.data if self.data.startswith("data:") else f"data:;base64,{self.data}"


class URLImageSource(Fields):
    type: Literal["url"]
    url: str = Field(description="A data URL, or one under --allowed-media-domains.")


class ImageBlockParam(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64ImageSource | URLImageSource, BY_TYPE, NO_OTHER_MEDIA]


class ThinkingBlockParam(Cacheable):
    ignored = Cacheable.ignored | {"signature"}

    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlockParam(Cacheable):
    """Only the server that wrote its `data` can read that, so it is an ignored field."""

    type: Literal["redacted_thinking"]


class ToolUseBlockParam(Cacheable):
    neutral: ClassVar = {"caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = Field({})


class ToolReferenceBlockParam(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


ResultBlock = Annotated[
    TextBlockParam | ImageBlockParam | ToolReferenceBlockParam, BY_TYPE, NO_OTHER_MEDIA
]


class ToolResultBlockParam(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ResultBlock], Field(fail_fast=True)] = ""
    is_error: bool = False


AnyBlock = Annotated[
    TextBlockParam
    | ImageBlockParam
    | ThinkingBlockParam
    | RedactedThinkingBlockParam
    | ToolUseBlockParam
    | ToolResultBlockParam,
    BY_TYPE,
    NO_OTHER_MEDIA,
]


class MessageParam(Fields):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"tool_calls": ([],)}
    refused: ClassVar = {"tool_calls": "are tool_use blocks on this route"}

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[AnyBlock], Field(fail_fast=True)]


class ToolParam(Cacheable):
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}
    refused: ClassVar = {"parameters": "is called input_schema on this route"}

    type: Literal["custom"]
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] = Field([], fail_fast=True)
    strict: bool = False
    eager_input_streaming: bool = Field(
        False, description="Stream a call's input as it is written, valid JSON or not."
    )


class ToolChoiceParam(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingParam(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormatParam(Fields):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfigParam(Fields):
    effort: str | None = None
    format: OutputFormatParam | None = None


class PromptParams(ModelRequest):
    """All that goes into the prompt, which is what count_tokens takes."""

    ignored = frozenset({"cache_control", "speed", "user_profile_id", "workspace_id", "betas"})
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"mcp_servers": ([],)}
    refused: ClassVar = {
        **dict.fromkeys(("mcp_servers", "container", "thread"), UNSUPPORTED),
        "instructions": "is called system on this route",
    }

    messages: list[MessageParam] = Field(min_length=1, fail_fast=True)
    system: str | TextBlocks = ""
    tools: list[Annotated[ToolParam, BY_TYPE, tagged("custom")]] = Field([], fail_fast=True)
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    thinking: ThinkingParam | None = None
    output_config: OutputConfigParam = OutputConfigParam()
    output_format: OutputFormatParam | None = Field(
        None, description="The older place of `output_config.format`."
    )
    chat_template_kwargs: JsonObject = Field({})


class MessagesRequest(SingleReplyFields, PromptParams):
    ignored = SingleReplyFields.ignored | PromptParams.ignored
    neutral: ClassVar = {**SingleReplyFields.neutral, **PromptParams.neutral}
    refused: ClassVar = {
        **SingleReplyFields.refused,
        **PromptParams.refused,
        "response_format": "is called output_config.format on this route",
    }

    max_tokens: int | None = Field(None, description="Lowered to what the context has room for.")
    stop_sequences: Texts | None = Field(None, description="Overrides `stop`.")
