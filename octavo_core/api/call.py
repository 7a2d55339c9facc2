"""What a caller asks for and what streams back, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from octavo_core.api.events import Content, Event, Reasoning, ToolCall
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class NamedTool:
    """The `tool_choice` that asks for exactly one call, of this tool."""

    name: str


# None shows the tools and parses calls where their format is known, but adds no grammar and refuses
# nothing: the caller has the model's own text to go by.
ToolChoice = Literal["auto", "required", "none"] | NamedTool | None


def tool_choice_of(given: object, tools: object = ()) -> ToolChoice:
    """From what a Python caller writes, which is OpenAI's form. A strict tool implies "auto"."""
    match given:
        case None if isinstance(tools, Sequence) and any(map(_is_strict, tools)):
            return "auto"
        case None | "auto" | "required" | "none":
            return cast(ToolChoice, given)
        case {"function": {"name": str(name)}} if name:
            return NamedTool(name)
    named = '{"type": "function", "function": {"name": NAME}}'
    raise InvalidRequest("tool_choice", f'must be "auto", "required", "none" or {named}')


def _is_strict(tool: object) -> bool:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    return isinstance(function, Mapping) and function.get("strict") is True


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation as plain, unchecked values, in the form that chat templates take."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True  # end with the header of the assistant's turn
    continue_final_message: bool = False  # instead, leave the last message open
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    documents: Sequence[Mapping[str, Any]] = ()
    reasoning_effort: str | None = None  # listed as ignored if the template cannot set it
    add_special_tokens: bool = False  # a template usually writes its own BOS


@dataclass(frozen=True, slots=True)
class ImagePrompt:
    """A text that holds the model's own placeholder for each of its images."""

    text: str
    images: Sequence[object]  # each a URL, a file's bytes or a Pillow image


Prompt = str | Sequence[int] | Chat | ImagePrompt


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateInput:
    """One Generate call. It becomes one request for each of its `n` choices."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    request_id: str = ""
    # Stands for the caller's API key. Each tenant has a prefix cache of its own.
    tenant: str = ""
    weight: float = 1.0  # of that key: busy keys share a replica in this proportion
    # Whether a text prompt gets what the tokenizer adds to one, such as BOS.
    add_special_tokens: bool = True
    # Keep only this many of the prompt's tokens; -1 keeps as many as fit.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"  # the end that loses tokens
    # Whether a keyword of `params.json_schema` that cannot be enforced is refused. If not, it is
    # dropped and listed, which suits an API that can tell its caller.
    strict_schema: bool = True
    # Whether a `max_tokens` that passes the model's context is lowered to fit, rather than refused.
    clamp_max_tokens: bool = False


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability, and the likeliest tokens at its position, best first."""

    token_id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """Where a choice ran, why there, and where its time went.

    The four phases add up to the time from the call's arrival to the choice's last token.
    """

    seed: int
    replica: str
    route_reason: str
    prepare_seconds: float = 0.0
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    preemptions: int
    migrations: int
    drafted_tokens: int
    accepted_tokens: int
    request_id: str = ""  # what `octavo explain` takes
    system_fingerprint: str = ""  # the identity of the model, with its adapter
    adapter: str = ""  # the name of the LoRA adapter, if there was one
    # Prompt tokens whose KV was loaded. Both also count in `Usage.cached_tokens`.
    restored_tokens: int = 0  # from the replica's host memory or disk
    transferred_tokens: int = 0  # from another replica


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What is new in one choice. The last one has a finish reason, usage and the receipt."""

    index: int
    text: str  # the model's own, with any think tags and tool markers
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob] = ()
    # On a choice's first delta: one for each prompt token after the first.
    prompt_logprobs: Sequence[TokenLogprob] = ()
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None  # the stop string or stop id that ended it; None for EOS
    usage: Usage | None = None
    receipt: Receipt | None = None
    # What the parser has made of the text since the last delta. It lags while the text could still
    # turn out to be a marker. None if the reply is not parsed, since it can only be content.
    events: Sequence[Event] | None = None

    @property
    def content(self) -> str:
        """The text without reasoning and tool calls."""
        if self.events is None:
            return self.text
        return "".join([each.text for each in self.events if isinstance(each, Content)])

    @property
    def reasoning(self) -> str:
        return "".join([each.text for each in self.events or () if isinstance(each, Reasoning)])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [each for each in self.events or () if isinstance(each, ToolCall)]
