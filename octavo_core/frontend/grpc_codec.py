"""The public protocol's messages and statuses, to and from Octavo's own types.

Servers decode inputs and encode deltas; clients do the reverse.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, Literal, TypeVar, cast

import grpc
from google.protobuf.message import Message

from octavo_core import errors
from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, Delta, GenerateInput, Prompt, Receipt, TokenLogprob, Usage
from octavo_core.api.events import Content, Event, Reasoning, ToolCall
from octavo_core.api.sampling_params import SamplingParams, grammar_field
from octavo_core.errors import InvalidRequest, OctavoError
from octavo_core.frontend.grpc_chat import decode_chat, encode_chat
from octavo_core.pb import inference_pb2 as pb

M = TypeVar("M", bound=Message)

_CODES: Mapping[type[OctavoError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ModelNotFound: grpc.StatusCode.NOT_FOUND,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.RequestFailed: grpc.StatusCode.INTERNAL,
}
ERROR_KEY = "octavo-error"  # trailing metadata: the error's class, which is finer than its code
# gRPC turns a status of about 8 kB into another error, and may spend 12 bytes on a character.
_MAX_STATUS_CHARS = 600


def status_of(error: OctavoError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    """The arguments of `context.abort` for an error."""
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    # To a client, a request that is too large is an invalid one like any other.
    kind = InvalidRequest if isinstance(error, errors.TooLarge) else type(error)
    trailers = ((ERROR_KEY, kind.__name__),)
    return next(codes, grpc.StatusCode.INTERNAL), str(error)[:_MAX_STATUS_CHARS], trailers


def error_of(code: grpc.StatusCode, details: str, trailers: Iterable[Any] = ()) -> OctavoError:
    """The error that a status stands for."""
    if code is grpc.StatusCode.INVALID_ARGUMENT:
        field, _, reason = details.partition(": ")
        too_long = (ERROR_KEY, errors.ContextTooLong.__name__) in map(tuple, trailers)
        return (errors.ContextTooLong if too_long else InvalidRequest)(field, reason)
    if (ERROR_KEY, errors.RateLimited.__name__) in map(tuple, trailers):
        return errors.RateLimited(details)
    for kind, known in _CODES.items():
        if known is code:
            return kind(details)
    return errors.RequestFailed(f"{code.name}: {details}")


# ---- Inputs ----


def decode_input(request: pb.GenerateRequest) -> GenerateInput:
    return GenerateInput(
        prompt=decode_prompt(request),
        params=_decode_sampling(request.sampling),
        model=checks.text("model", request.model, limits.MAX_LABEL_CHARS),
        priority=request.priority,
        cache_salt=request.cache_salt,
        request_id=request.request_id,
    )


def decode_prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if request.HasField("prompt"):
        return request.prompt
    if request.HasField("chat"):
        return decode_chat(request.chat)
    if isinstance(request, pb.GenerateRequest) and request.HasField("tokens"):
        return checks.sequence("tokens", request.tokens.ids, limits.MAX_PROMPT_TOKENS)
    raise InvalidRequest("prompt", "the request has no prompt, tokens or chat")


def _decode_sampling(message: pb.Sampling) -> SamplingParams:
    # Lists stay protobuf's own, so that their lengths are checked before they are copied.
    given = {field.name: value for field, value in message.ListFields()}
    if "choice" in given:
        given["choice"] = message.choice.options
    return SamplingParams(**given)


def encode_input(given: GenerateInput) -> pb.GenerateRequest:
    return build_message(
        pb.GenerateRequest,
        model=given.model,
        sampling=_encode_sampling(given.params),
        priority=given.priority,
        cache_salt=given.cache_salt,
        request_id=given.request_id,
        **_encode_prompt(given.prompt),
    )


def encode_tokenize(prompt: str | Chat, model: str) -> pb.TokenizeRequest:
    return build_message(pb.TokenizeRequest, model=model, **_encode_prompt(prompt))


def encode_load_adapter(
    name: str, path: str, base_model: str, inplace: bool
) -> pb.LoadLoraAdapterRequest:
    return build_message(
        pb.LoadLoraAdapterRequest,
        lora_name=name,
        lora_path=path,
        base_model_name=base_model,
        load_inplace=inplace,
    )


def encode_unload_adapter(name: str) -> pb.UnloadLoraAdapterRequest:
    return build_message(pb.UnloadLoraAdapterRequest, lora_name=name)


def build_message(kind: type[M], **values: Any) -> M:
    """Set one field at a time, to name the one whose value protobuf will not take."""
    message = kind()
    for name, value in values.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError):
            raise InvalidRequest(name, "has the wrong type, or a value out of range") from None
    return message


def _encode_prompt(prompt: Prompt) -> dict[str, object]:
    if isinstance(prompt, str):
        return {"prompt": checks.text("prompt", prompt, limits.MAX_PROMPT_CHARS)}
    if isinstance(prompt, Chat):
        return {"chat": encode_chat(prompt)}
    ids = checks.token_ids("prompt", prompt, limits.MAX_PROMPT_TOKENS, limits.INT32_MAX)
    return {"tokens": pb.Tokens(ids=ids.tolist())}


def _encode_sampling(params: SamplingParams) -> pb.Sampling:
    if not isinstance(params, SamplingParams):
        raise checks.wrong_type("sampling", "SamplingParams", params)
    grammar_field(params)  # a oneof would keep the last of two without a word
    given = {field.name: getattr(params, field.name) for field in fields(params)}
    if isinstance(params.stop, str):
        given["stop"] = [params.stop]
    if params.choice is not None:
        options = checks.sequence("choice", params.choice, limits.MAX_GRAMMAR_OPTIONS)
        given["choice"] = {"options": options}
    if not isinstance(params.json_schema, str | None):
        copier = checks.JsonCopier(limits.MAX_GRAMMAR_CHARS)
        given["json_schema"] = json.dumps(copier.copy("json_schema", params.json_schema))
    set_fields = {name: value for name, value in given.items() if value is not None}
    return build_message(pb.Sampling, **set_fields)


# ---- Deltas ----


def encode_delta(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(index=delta.index, text=delta.text, token_ids=delta.token_ids)
    if delta.logprobs or delta.prompt_logprobs:
        response.logprobs.extend(map(_encode_logprob, delta.logprobs))
        response.prompt_logprobs.extend(map(_encode_logprob, delta.prompt_logprobs))
    if delta.events is not None:
        response.reasoning, response.content = delta.reasoning, delta.content
        for call in delta.tool_calls:
            _fill(response.tool_calls.add(), call)
    if delta.finish_reason:
        response.finish_reason = delta.finish_reason
    if isinstance(delta.stop_reason, str):
        response.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        response.stop_token_id = delta.stop_reason
    if delta.usage:
        _fill(response.usage, delta.usage)
    if delta.receipt:
        _fill(response.receipt, delta.receipt)
    return response


def _fill(message: Message, value: Any) -> None:
    """The reverse of `decode_as`."""
    for field in fields(value):
        setattr(message, field.name, getattr(value, field.name))


def decode_delta(response: pb.GenerateResponse) -> Delta:
    stop_field = response.WhichOneof("stop_reason")
    # Protobuf slices a repeated field faster than it iterates over one.
    return Delta(
        index=response.index,
        text=response.text,
        token_ids=response.token_ids[:],
        logprobs=list(map(_decode_logprob, response.logprobs[:])),
        prompt_logprobs=list(map(_decode_logprob, response.prompt_logprobs[:])),
        finish_reason=cast(Literal["stop", "length"], response.finish_reason) or None,
        stop_reason=getattr(response, stop_field) if stop_field else None,
        usage=decode_as(Usage, response.usage) if response.HasField("usage") else None,
        receipt=decode_as(Receipt, response.receipt) if response.HasField("receipt") else None,
        events=_decode_events(response) if response.HasField("content") else None,
    )


def _decode_events(response: pb.GenerateResponse) -> list[Event]:
    """A message does not say where its content stood among its calls, so that comes first."""
    texts: list[Reasoning | Content] = [Reasoning(response.reasoning), Content(response.content)]
    calls = (decode_as(ToolCall, call) for call in response.tool_calls[:])
    return [*(each for each in texts if each.text), *calls]


def decode_as(kind: type[Any], message: object) -> Any:
    """The dataclass whose fields have the same names as the message's."""
    return kind(**{field.name: getattr(message, field.name) for field in fields(kind)})


def _encode_logprob(entry: TokenLogprob) -> pb.TokenLogprob:
    top = [_encode_logprob(each) for each in entry.top]
    return pb.TokenLogprob(token_id=entry.token_id, text=entry.text, logprob=entry.logprob, top=top)


def _decode_logprob(message: pb.TokenLogprob) -> TokenLogprob:
    top = tuple(map(_decode_logprob, message.top))
    return TokenLogprob(message.token_id, message.text, message.logprob, top)
