"""/v1/rerank, in the shape that Jina, Cohere and vLLM share, and vLLM's /v1/score."""

import time
from typing import Annotated, ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from octavo_core.api.pooling import PoolingResult
from octavo_core.errors import InvalidRequest
from router.api.endpoint import Caller
from router.api.generation import Texts, request_id_of
from router.api.pooling import PoolingEndpoint, PoolingFields, PoolingJob
from router.api.schema import Fields
from router.openai.embeddings import PoolingUsage, usage_of

_OWN_LIMITS = ("max_tokens_per_query", "max_tokens_per_doc", "max_chunks_per_doc")
# vLLM's names for the two sides of a score, the present ones first.
_QUERY_NAMES = ("queries", "text_1", "data_1")
_DOCUMENT_NAMES = ("documents", "text_2", "data_2", "items")


class ScoringFields(PoolingFields):
    neutral: ClassVar = {
        **PoolingFields.neutral,
        **dict.fromkeys(_OWN_LIMITS, (0,)),
        "rank_fields": (["text"],),
    }
    refused: ClassVar = {
        **PoolingFields.refused,
        **dict.fromkeys(_OWN_LIMITS, "is not supported; use truncate_prompt_tokens"),
        "rank_fields": "is not supported; only a document's text is read",
    }


class Document(Fields):
    refused: ClassVar = {"image": "images are not supported; send text only"}

    text: str


class RerankRequest(ScoringFields):
    query: str = Field(description="What the documents are ranked for.")
    documents: Annotated[list[str | Document], Field(fail_fast=True)] | str = Field(
        description="Texts, or objects with a `text`."
    )
    top_n: int = Field(0, ge=0, description="Return only the best so many. 0 is all.")
    return_documents: bool = Field(True, description="Put each document's text in its result.")


class ScoreRequest(ScoringFields):
    queries: str | Texts | None = Field(None, description="One for all documents, or one for each.")
    documents: str | Texts | None = Field(None, description="The texts to score.")
    text_1: str | Texts | None = Field(None, description="Another name of `queries`.")
    text_2: str | Texts | None = Field(None, description="Another name of `documents`.")
    data_1: str | Texts | None = Field(None, description="Another name of `queries`.")
    data_2: str | Texts | None = Field(None, description="Another name of `documents`.")
    items: str | Texts | None = Field(None, description="Another name of `documents`.")


class RankedText(TypedDict):
    text: str


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(TypedDict):
    id: str
    model: str
    usage: PoolingUsage
    results: list[Ranked]


class Score(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


def translate_rerank(request: RerankRequest, caller: Caller) -> PoolingJob:
    request_id = request_id_of("rerank-", request, caller)
    given = [request.documents] if isinstance(request.documents, str) else request.documents
    texts = [each if isinstance(each, str) else each.text for each in given]

    def ranked(index: int, score: float) -> Ranked:
        entry: Ranked = {"index": index, "relevance_score": score}
        if request.return_documents:
            entry["document"] = {"text": texts[index]}
        return entry

    def reply(result: PoolingResult) -> Ranking:
        results = [ranked(*each) for each in result.ranking(request.top_n)]
        usage = usage_of(result)
        return {"id": request_id, "model": result.model, "usage": usage, "results": results}

    pooling_input = request.as_input(request_id, texts=texts, queries=[request.query])
    return PoolingJob(pooling_input, reply, {"queries[0]": "query", "input": "documents"})


def translate_score(request: ScoreRequest, caller: Caller) -> PoolingJob:
    request_id = request_id_of("score-", request, caller)
    query_name, queries = _side(request, _QUERY_NAMES)
    document_name, documents = _side(request, _DOCUMENT_NAMES)

    def reply(result: PoolingResult) -> ScoreList:
        scores = enumerate(result.values.tolist())
        return {
            "id": request_id,
            "object": "list",
            "created": int(time.time()),
            "model": result.model,
            "data": [{"object": "score", "index": index, "score": each} for index, each in scores],
            "usage": usage_of(result),
        }

    aliases = {"queries": query_name, "documents": document_name, "input": document_name}
    return PoolingJob(
        request.as_input(request_id, texts=documents, queries=queries), reply, aliases
    )


def _side(request: ScoreRequest, names: tuple[str, ...]) -> tuple[str, list[str]]:
    """The name under which one side was sent, and its texts."""
    if not (sent := [name for name in names if name in request.model_fields_set]):
        raise InvalidRequest(" or ".join(names[:2]), "is required")
    if len(sent) > 1:
        raise InvalidRequest(sent[0], f"cannot be combined with {sent[1]}")
    texts = getattr(request, sent[0])
    return sent[0], [texts] if isinstance(texts, str) else texts


RERANK = PoolingEndpoint(
    name="rerank",
    paths=("/v1/rerank", "/rerank", "/v2/rerank"),
    schema=RerankRequest,
    example={"query": "Where is Oslo?", "documents": ["Lima is in Peru.", "Oslo is in Norway."]},
    response_schema=Ranking,
    translate=translate_rerank,
)
SCORE = PoolingEndpoint(
    name="score",
    paths=("/v1/score", "/score"),
    schema=ScoreRequest,
    example={"queries": "Where is Oslo?", "documents": ["Oslo is in Norway."]},
    response_schema=ScoreList,
    translate=translate_score,
)
