"""The JSON that comes in: OpenAI's fields and vLLM's extras.

Only shapes are checked here. Ranges are checked by the input processor, for every API alike.
"""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model

from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.api.sampling_params import SCALAR_FIELDS
from router.api.schema import Annotatable, Fields

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
JsonObject = dict[str, Any]


class TextPart(Annotatable):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class FunctionCall(Annotatable):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Annotatable):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Annotatable):
    role: str = Field(min_length=1)
    content: str | Annotated[list[TextPart | str], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # These would carry meaning, so they may not pass as notes.
    function_call: None = None
    audio: None = None


class Function(Annotatable):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Annotatable):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class JsonSchemaFormat(Fields):
    ignored = frozenset({"name", "description", "strict"})  # a schema is always enforced

    json_schema: JsonObject = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Fields):
    ignored = frozenset({"disable_fallback"})
    neutral: ClassVar = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = Field(None, description="In Lark or GBNF.")


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Fields):
    model: str = Field(
        "", max_length=MAX_LABEL_CHARS, description="May be left out when one model is served."
    )


if TYPE_CHECKING:
    SamplingFields = ModelRequest
else:  # every number and switch of `SamplingParams`; a subclass declares those that differ here
    SamplingFields = create_model(
        "SamplingFields",
        __base__=ModelRequest,
        **{field.name: (field.type, None) for field in SCALAR_FIELDS},
    )


class GenerationRequest(SamplingFields):
    ignored = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        | {"guided_decoding_backend", "spaces_between_special_tokens"}
    )
    neutral: ClassVar = {
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "early_stopping": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "store": (False,),
        "suffix": ("",),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "vllm_xargs": ({},),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    best_of: int | None = Field(None, description="Only if it equals `n`.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, description="Overrides `max_tokens`.")
    seed: int | None = Field(None, description="-1 is the same as none.")
    logit_bias: dict[int, float] | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None

    # At most one constraint among these.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep only the last so many; -1 keeps as many as fit."
    )
    priority: int = Field(0, description="Lower runs first, under the priority policy.")
    cache_salt: str = ""
    request_id: str = ""


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True


class ChatFields(Fields):
    """All that goes into a chat's prompt."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    documents: list[JsonObject] = Field([], fail_fast=True)
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: Literal[False] = Field(False, description="A template writes its own.")


class ChatRequest(GenerationRequest, ChatFields):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeRequest(ModelRequest):
    return_token_strs: bool = False


class TokenizeTextRequest(TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChatRequest(TokenizeRequest, ChatFields):
    pass


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
