"""/v1/embeddings, as OpenAI has it, with vLLM's extra fields."""

import time
from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictInt
from typing_extensions import TypedDict

from octavo_core.api.pooling import PoolingResult
from octavo_core.protocol.request import Floats
from router.admission.reply_memory import ENCODED_VALUE_BYTES, PACKED_VALUE_BYTES
from router.api.endpoint import Caller
from router.api.generation import Texts, request_id_of
from router.api.pooling import PoolingEndpoint, PoolingFields, PoolingJob
from router.api.schema import as_array

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class EmbeddingRequest(PoolingFields):
    neutral: ClassVar = {
        **PoolingFields.neutral,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }
    refused: ClassVar = {
        **PoolingFields.refused,
        "embed_dtype": "must be float32",
        "endianness": "must be little",
        "messages": "is not supported on this route; send input",
    }

    input: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(
        description="A text or token ids, or a list of either."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="With `base64`, each embedding is packed as little-endian float32."
    )
    dimensions: int | None = Field(None, description="Keep only the first so many values.")
    normalize: bool | None = Field(None, description="The older name of `use_activation`.")
    add_special_tokens: bool = True


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[Embedding]
    usage: PoolingUsage


def usage_of(result: PoolingResult) -> PoolingUsage:
    tokens = result.usage.prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def translate(request: EmbeddingRequest, caller: Caller) -> PoolingJob:
    request_id, given = request_id_of("embd-", request, caller), request.input
    is_one = isinstance(given, str) or (bool(given) and isinstance(given[0], int))
    is_packed = request.encoding_format == "base64"

    def reply(result: PoolingResult) -> EmbeddingList:
        return {
            "id": request_id,
            "object": "list",
            "created": int(time.time()),
            "model": result.model,
            "system_fingerprint": result.identity,
            "data": as_array(_embeddings(result.values, is_packed)),
            "usage": usage_of(result),
        }

    activates = request.normalize if request.use_activation is None else request.use_activation
    pooling_input = request.as_input(
        request_id,
        texts=[given] if is_one else given,
        dimensions=request.dimensions,
        use_activation=activates,
        add_special_tokens=request.add_special_tokens,
    )
    value_bytes = PACKED_VALUE_BYTES if is_packed else ENCODED_VALUE_BYTES
    return PoolingJob(pooling_input, reply, {"input[0]": "input"} if is_one else {}, value_bytes)


def _embeddings(vectors: Floats, is_packed: bool) -> Iterator[Embedding]:
    """While `to_json` reads from this, other threads can run."""
    for index, vector in enumerate(vectors.astype("<f4", copy=False)):
        embedding = b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        yield {"object": "embedding", "index": index, "embedding": embedding}


ENDPOINT = PoolingEndpoint(
    name="create_embeddings",
    paths=("/v1/embeddings",),
    schema=EmbeddingRequest,
    example={"input": ["The first text.", "The second."]},
    response_schema=EmbeddingList,
    translate=translate,
)
