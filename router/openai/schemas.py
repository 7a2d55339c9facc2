"""The JSON that goes out: OpenAI's shapes, with vLLM's extra fields and Octavo's receipt.

These are plain dictionaries at run time, which keeps a streamed token cheap. As types they are
checked by mypy and published in the OpenAPI document.
"""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read Python 3.11's own

from octavo_core.api.call import Receipt


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: ErrorDetail


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None  # unknown for a token that is not among the alternatives asked for
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class ChoiceFields(TypedDict):
    """What a choice has on both routes, streamed or not."""

    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int] | None]
    receipt: NotRequired[Receipt]


class PromptFields(TypedDict, total=False):
    """On each choice of a completion, which may have many prompts; at the top of a chat."""

    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | None


class ChatPromptFields(PromptFields, total=False):
    prompt_text: str | None


class ResponseFields(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: NotRequired[str]  # the model's identity
    # Always null, and left out of a stream's chunks.
    service_tier: NotRequired[None]
    kv_transfer_params: NotRequired[None]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ChoiceFields, PromptFields):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(ResponseFields):
    choices: list[CompletionChoice]
    usage: TokenUsage


class ChatAlternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CalledCustomTool(TypedDict):
    name: str
    input: str


class AssistantToolCall(TypedDict):
    """In a stream, every piece has `index`, and only a call's first has its id, type and name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[CalledFunction]
    custom: NotRequired[CalledCustomTool]  # in place of `function`, and always in one piece


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    reasoning_content: str | None  # the same text under its older name, which many still read
    tool_calls: list[AssistantToolCall]
    refusal: None
    annotations: None
    audio: None
    function_call: None


class ChatChoice(ChoiceFields):
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]  # in a stream, in place of `message`
    logprobs: ChatLogprobs | None


class ChatCompletion(ResponseFields, ChatPromptFields):
    choices: list[ChatChoice]
    usage: TokenUsage


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str  # of an adapter, its path; a key that is no admin's sees only its name
    parent: str | None  # of an adapter, its base model
    max_model_len: int
    max_images: int  # in one prompt; 0 if it takes none
    replicas: int
    task: str  # "generate", "embed" or "score"


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    tokenizer_class: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int
