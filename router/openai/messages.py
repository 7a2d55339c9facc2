"""The JSON of a chat's conversation: its messages and its tools."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from router.api.schema import BY_TYPE, NO_OTHER_MEDIA, Fields, JsonObject, image_tagged, tagged

# Marks for other servers' prompt caches. Octavo caches every prefix.
CACHE_MARKS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class TextPart(Fields):
    ignored = CACHE_MARKS | {"annotations"}

    type: Literal["text", "input_text", "output_text"]
    text: str


class ImageUrl(Fields):
    neutral: ClassVar = {"detail": ("auto",)}  # the model's own processor sets the size

    url: str = Field(description="A data URL, or one under --allowed-media-domains.")


class ImagePart(Fields):
    ignored = CACHE_MARKS
    neutral: ClassVar = ImageUrl.neutral
    refused: ClassVar = {"file_id": "is not supported, since Octavo stores nothing; send image_url"}

    type: Literal["image_url", "input_image"]
    image_url: str | ImageUrl

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(Fields):
    ignored = frozenset({"signature", "closed"})

    type: Literal["thinking"]
    thinking: str | Annotated[list[Annotated[TextPart, tagged("text")]], Field(fail_fast=True)]


class ReasoningPart(Fields):
    type: Literal["reasoning"]
    text: str | None = None
    reasoning: str | None = None  # in place of `text`


class RedactedPart(Fields):
    """Only the server that wrote its `data` can read that, so it is an ignored field."""

    type: Literal["redacted_thinking"]


Part = Annotated[
    TextPart | ImagePart | RefusalPart | ThinkingPart | ReasoningPart | RedactedPart,
    BY_TYPE,
    tagged("text"),
    image_tagged("image_url"),
    NO_OTHER_MEDIA,
]


class FunctionCall(Fields):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Fields):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["function"]
    function: FunctionCall


class CustomCall(Fields):
    name: str
    input: str = ""


class CustomToolCall(Fields):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["custom"]
    custom: CustomCall


class Message(Fields):
    # Clients add these to our replies, and send them back.
    ignored = CACHE_MARKS | {"annotations", "parsed", "provider_specific_fields"}
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"images": ([],)}
    refused: ClassVar = {"images": "are image_url parts of the content on this route"}

    role: str = Field(min_length=1)
    content: str | Annotated[list[Part | str], Field(fail_fast=True)] = ""
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[Annotated[ToolCall | CustomToolCall, BY_TYPE, tagged("function")]] = Field(
        [], fail_fast=True
    )
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    function_call: FunctionCall | None = None
    audio: None = None

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        """Ignoring `parts` or `text` would leave the message empty. A reply may really be empty."""
        if self.unknown and self.role != "assistant" and "content" not in self.model_fields_set:
            raise PydanticCustomError("refused", "has no `content`, which is where its text goes")
        return self


class Function(Fields):
    refused: ClassVar = {"input_schema": "is called parameters on this route"}

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Fields):
    ignored = CACHE_MARKS

    type: Literal["function"]
    function: Function


class CustomGrammar(Fields):
    definition: str
    syntax: Literal["lark", "regex"]


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class Custom(Fields):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")


class CustomTool(Fields):
    ignored = CACHE_MARKS

    type: Literal["custom"]
    custom: Custom


AnyTool = Annotated[Tool | CustomTool, BY_TYPE, tagged("function")]


class NamedTool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[AnyTool] = Field(fail_fast=True)


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


AnyToolChoice = (
    Literal["none", "auto", "required"]
    | Annotated[NamedTool | CustomTool | AllowedToolsChoice, BY_TYPE, tagged("function")]
)
