"""The JSON that comes in to /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from router.api.generation import SingleReplyFields
from router.api.schema import (
    BY_TYPE,
    NO_MEDIA,
    NO_OTHER_MEDIA,
    UNSUPPORTED,
    Fields,
    JsonObject,
    image_tagged,
    refusal,
    tagged,
)
from router.openai.messages import CACHE_MARKS, ImagePart, RefusalPart

_STATELESS = "is not supported, since Octavo stores nothing; send the whole conversation as input"


class ItemText(Fields):
    ignored = CACHE_MARKS | {"annotations", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


ItemPart = Annotated[
    ItemText | ImagePart | RefusalPart,
    BY_TYPE,
    tagged("text"),
    image_tagged("input_image"),
    NO_OTHER_MEDIA,
]
ItemParts = Annotated[list[ItemPart], Field(fail_fast=True)]
ItemTexts = Annotated[
    list[Annotated[ItemText | RefusalPart, BY_TYPE, tagged("text"), NO_MEDIA]],
    Field(fail_fast=True),
]


class Item(Fields):
    ignored = frozenset({"id", "status", "phase", "parsed_arguments"})


class MessageItem(Item):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"tool_calls": ([],)}
    refused: ClassVar = {"tool_calls": "are function_call items on this route"}

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: str | ItemParts = ""


class ReasoningItem(Item):
    neutral: ClassVar = {"encrypted_content": ("",)}

    type: Literal["reasoning"]
    content: ItemTexts = Field([])
    summary: ItemTexts = Field([], description="Used only if there is no `content`.")


class CallItem(Item):
    call_id: str
    name: str
    namespace: str = ""


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str = "{}"


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""


class ResultItem(Item):
    ignored = Item.ignored | {"name", "namespace"}  # its call has these

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: str | ItemParts


def _refuse_reference(item: Any) -> Any:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or set(item) == {"id"}):
        raise refusal("type", f"item_reference {_STATELESS}")
    return item


AnyItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ResultItem,
    BY_TYPE,
    tagged("message"),
    BeforeValidator(_refuse_reference),
]


class ToolFields(Fields):
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None


class FunctionToolSpec(ToolFields):
    refused: ClassVar = {"input_schema": "is called parameters on this route"}

    type: Literal["function"]
    parameters: JsonObject | None = None
    strict: bool = False


class CustomInputFormat(Fields):
    type: Literal["text", "grammar"]
    definition: str | None = None
    syntax: Literal["lark", "regex"] | None = None


class CustomToolSpec(ToolFields):
    type: Literal["custom"]
    format: CustomInputFormat = CustomInputFormat(type="text")


class NamespaceSpec(ToolFields):
    type: Literal["namespace"]
    tools: list[Annotated[FunctionToolSpec | CustomToolSpec, BY_TYPE]] = Field(fail_fast=True)


class ChosenTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(fail_fast=True)


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: JsonObject = Field(alias="schema")
    strict: bool = Field(False, description="Refuse a keyword that cannot be enforced.")


class TextOptions(Fields):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")


class ReasoningOptions(Fields):
    neutral: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class ResponsesRequest(SingleReplyFields):
    ignored = (SingleReplyFields.ignored - {"metadata"}) | {
        "max_tool_calls",  # of the tools that a server runs itself
        "storage_routing",
        "stream_options",
    }
    neutral: ClassVar = {
        **SingleReplyFields.neutral,
        "background": (False,),
        "previous_response_id": ("",),
        "store": (False,),
        "top_logprobs": (0,),
    }
    refused: ClassVar = {
        **SingleReplyFields.refused,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        "background": "is not supported, since Octavo stores nothing; use stream",
        "messages": "is called input on this route",
        "moderation": UNSUPPORTED,
        "response_format": "is called text.format on this route",
        "system": "is called instructions on this route",
    }

    input: str | Annotated[list[AnyItem], Field(fail_fast=True)] = Field([])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, description="Overrides `max_tokens`.")
    tools: list[Annotated[FunctionToolSpec | CustomToolSpec | NamespaceSpec, BY_TYPE]] = Field(
        [], fail_fast=True
    )
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[ChosenTool | ChosenTools, BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    include_reasoning: bool = True
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="`auto` is the same as a `truncate_prompt_tokens` of -1."
    )
    metadata: JsonObject = Field({}, description="Comes back in the reply.")
    chat_template_kwargs: JsonObject = Field({})
