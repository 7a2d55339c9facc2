"""The JSON that comes in: OpenAI's fields and vLLM's extras.

Only shapes are checked here. Ranges are checked by the input processor, for every API alike.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from router.api.generation import GenerationFields, ModelRequest, Texts, TokenIds
from router.api.schema import UNSUPPORTED, Fields, JsonObject
from router.openai.messages import AnyTool, AnyToolChoice, Message


class JsonSchemaFormat(Fields):
    ignored = frozenset({"name", "description"})

    json_schema: JsonObject = Field({"type": "object"}, alias="schema")
    strict: bool = Field(False, description="Refuse a keyword that cannot be enforced.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Fields):
    ignored = frozenset({"disable_fallback"})
    neutral: ClassVar = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }
    refused: ClassVar = dict.fromkeys(
        (*neutral, "structural_tag", "whitespace_pattern"), UNSUPPORTED
    )

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = Field(None, description="In Lark or GBNF.")


class StreamOptions(Fields):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(GenerationFields):
    ignored = GenerationFields.ignored | {
        "prediction",
        "guided_decoding_backend",
        "spaces_between_special_tokens",
    }
    neutral: ClassVar = {
        **GenerationFields.neutral,
        "early_stopping": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "store": (False,),
        "suffix": ("",),
        "verbosity": ("medium",),
    }
    refused: ClassVar = {
        **GenerationFields.refused,
        **dict.fromkeys(("audio", "modalities"), "is not supported, since replies are text only"),
        **dict.fromkeys(("moderation", "web_search_options"), UNSUPPORTED),
        "function_call": "is not supported; use tool_choice",
        "functions": "is not supported; use tools",
        "guided_whitespace_pattern": UNSUPPORTED,
        "suffix": "is not supported; write the model's fill-in-the-middle tokens into the prompt",
    }

    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    best_of: int | None = Field(None, description="Only if it equals `n`.")
    max_completion_tokens: int | None = Field(None, description="Overrides `max_tokens`.")

    # At most one constraint among these.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0)
    logprob_token_ids: TokenIds | None = Field(
        None, description="With `logprobs`: report these tokens in place of the likeliest."
    )
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True


class ChatFields(Fields):
    """All that goes into a chat's prompt."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: AnyToolChoice = "auto"
    documents: list[JsonObject] = Field([], fail_fast=True)
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = Field(False, description="A template usually writes its own.")


class ChatRequest(GenerationRequest, ChatFields):
    neutral: ClassVar = {**GenerationRequest.neutral, "system": ("",), "instructions": ("",)}
    refused: ClassVar = {
        **GenerationRequest.refused,
        **dict.fromkeys(("system", "instructions"), "goes in a system message on this route"),
    }

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False


class TokenizeRequest(ModelRequest):
    return_token_strs: bool = False


class TokenizeTextRequest(TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChatRequest(TokenizeRequest, ChatFields):
    refused: ClassVar = {"chat_template": UNSUPPORTED}


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
