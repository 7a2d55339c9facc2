"""Embed and Rerank in the public protocol, to and from Octavo's own types."""

from dataclasses import asdict
from typing import Any

from octavo_core.api import checks, limits
from octavo_core.api.pooling import PoolingInput, PoolingResult, count_ids
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.grpc_codec import build_message
from octavo_core.pb import inference_pb2 as pb

# These have one name and one meaning in `PoolingInput` and in both requests.
_PLAIN = ("model", "priority", "cache_salt", "request_id")
_OPTIONAL = ("instruction", "use_activation", "truncate_prompt_tokens")
_MOST = limits.MAX_POOLING_INPUTS


def decode_embed(request: pb.EmbedRequest) -> PoolingInput:
    inputs = checks.sequence("input", request.input, _MOST)
    return PoolingInput(
        texts=[each.tokens.ids if each.HasField("tokens") else each.text for each in inputs],
        dimensions=request.dimensions if request.HasField("dimensions") else None,
        **_decode_shared(request),
    )


def decode_rerank(request: pb.RerankRequest) -> PoolingInput:
    checks.integer("top_n", request.top_n, 0)
    documents = checks.sequence("documents", request.documents, _MOST)
    return PoolingInput(texts=documents, queries=[request.query], **_decode_shared(request))


def _decode_shared(request: pb.EmbedRequest | pb.RerankRequest) -> dict[str, Any]:
    checks.text("model", request.model, limits.MAX_LABEL_CHARS)
    given = {field.name: value for field, value in request.ListFields()}
    return {name: given[name] for name in (*_PLAIN, *_OPTIONAL) if name in given}


def encode_embed(given: PoolingInput) -> pb.EmbedRequest:
    texts = enumerate(checks.sequence("input", given.texts, _MOST))
    inputs = [_encode_input(f"input[{index}]", each) for index, each in texts]
    shared = _encode_shared(given)
    return build_message(pb.EmbedRequest, input=inputs, dimensions=given.dimensions, **shared)


def encode_rerank(given: PoolingInput, top_n: int) -> pb.RerankRequest:
    if given.dimensions is not None:
        raise InvalidRequest("dimensions", "is for embeddings only")
    [query] = [_text("query", each) for each in given.queries or ()]
    texts = enumerate(checks.sequence("documents", given.texts, _MOST))
    documents = [_text(f"documents[{index}]", each) for index, each in texts]
    shared = _encode_shared(given)
    return build_message(pb.RerankRequest, query=query, documents=documents, top_n=top_n, **shared)


def _encode_shared(given: PoolingInput) -> dict[str, Any]:
    return {name: getattr(given, name) for name in (*_PLAIN, *_OPTIONAL)}


def _encode_input(field: str, given: object) -> pb.EmbedInput:
    if isinstance(given, str):
        return pb.EmbedInput(text=_text(field, given))
    count_ids(field, given)
    ids = checks.token_ids(field, given, limits.MAX_PROMPT_TOKENS, limits.INT32_MAX)
    return pb.EmbedInput(tokens=pb.Tokens(ids=ids.tolist()))


def _text(field: str, given: object) -> str:
    return checks.text(field, given, limits.MAX_PROMPT_CHARS)


def encode_embeddings(request_id: str, result: PoolingResult) -> pb.EmbedResponse:
    response = pb.EmbedResponse(**_about(request_id, result))
    for vector in result.values:
        response.embeddings.add(values=vector.tolist())
    return response


def encode_ranking(request_id: str, top_n: int, result: PoolingResult) -> pb.RerankResponse:
    results = [
        pb.RerankResult(index=at, relevance_score=score) for at, score in result.ranking(top_n)
    ]
    return pb.RerankResponse(results=results, **_about(request_id, result))


def _about(request_id: str, result: PoolingResult) -> dict[str, Any]:
    return {
        "usage": asdict(result.usage),
        "model": result.model,
        "system_fingerprint": result.identity,
        "request_id": request_id,
    }
