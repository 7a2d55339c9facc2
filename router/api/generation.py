"""The fields that every generating route has, and how they become a `GenerateInput`."""

import uuid
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model

from octavo_core.api import checks, limits
from octavo_core.api.call import GenerateInput, Prompt
from octavo_core.api.sampling_params import SCALAR_FIELDS, SamplingParams
from router.api.endpoint import Caller
from router.api.schema import UNSUPPORTED, Fields, most_keys

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]

_SAMPLING_NAMES = frozenset(field.name for field in fields(SamplingParams))
# Not every API has room for these in its reply.
_CHOICE_NAMES = ("n", "logprobs", "prompt_logprobs")
# vLLM's fields that Octavo lacks, each with the values that leave it off.
_LACKING: dict[str, tuple[object, ...]] = {
    "chat_template": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
}


class ModelRequest(Fields):
    model: str = Field(
        "",
        max_length=limits.MAX_LABEL_CHARS,
        description="A model or an adapter. May be left out if only one model has this task.",
    )


class CallFields(ModelRequest):
    """Those of any request that a replica runs."""

    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep only so many; -1 keeps as many as fit."
    )
    priority: int = Field(0, description="Lower runs first, under the priority policy.")
    cache_salt: str = ""
    request_id: str = ""


if TYPE_CHECKING:
    SamplingFields = CallFields
else:  # the numbers and switches of `SamplingParams`; a subclass declares those that differ here
    SamplingFields = create_model(
        "SamplingFields",
        __base__=CallFields,
        **{
            each.name: (each.type, None) for each in SCALAR_FIELDS if each.name not in _CHOICE_NAMES
        },
    )


class GenerationFields(SamplingFields):
    ignored = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    neutral: ClassVar = _LACKING | {"mm_processor_kwargs": ({},), "vllm_xargs": ({},)}
    refused: ClassVar = dict.fromkeys(_LACKING, UNSUPPORTED)

    stream: bool = False
    max_tokens: int | None = None
    seed: int | None = Field(None, description="-1 is the same as none.")
    logit_bias: Annotated[dict[int, float], most_keys(limits.MAX_LOGIT_BIASES)] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Texts | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None
    truncation_side: Literal["left", "right"] = Field("left", description="The end that is cut.")


class SingleReplyFields(GenerationFields):
    """For an API whose reply is one message: it has no place for choices or logprobs."""

    neutral: ClassVar = {
        **GenerationFields.neutral,
        "n": (1,),
        "logprobs": (False,),
        "logprob_token_ids": ([],),
    }
    refused: ClassVar = {
        **GenerationFields.refused,
        **dict.fromkeys(
            (
                *_CHOICE_NAMES,
                *("top_logprobs", "logprob_token_ids", "response_format", "structured_outputs"),
                *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            ),
            "is not supported on this route; use /v1/chat/completions",
        ),
    }


def request_id_of(prefix: str, request: CallFields, caller: Caller) -> str:
    label = caller.request_id or request.request_id or uuid.uuid4().hex
    return prefix + checks.text("request_id", label, limits.MAX_LABEL_CHARS - len(prefix))


def sampling_of(request: GenerationFields, **overrides: Any) -> SamplingParams:
    """Takes each field that the request has under the same name."""
    names = _SAMPLING_NAMES.intersection(type(request).model_fields)
    given = {name: getattr(request, name) for name in names}
    given["seed"] = None if request.seed == -1 else request.seed  # vLLM's "no seed"
    return SamplingParams(**given | overrides)


def input_of(
    prompt: Prompt,
    params: SamplingParams,
    request: GenerationFields,
    request_id: str,
    **options: Any,
) -> GenerateInput:
    return GenerateInput(
        prompt=prompt,
        params=params,
        model=request.model,
        priority=request.priority,
        cache_salt=request.cache_salt,
        request_id=request_id,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        truncation_side=request.truncation_side,
        **options,
    )
