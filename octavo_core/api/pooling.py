"""What a caller asks of a pooling model and what comes back, whichever API it came through."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import asdict, dataclass
from typing import Any, Literal

from octavo_core.api import checks
from octavo_core.api.call import Usage
from octavo_core.api.pooling_params import PoolingParams
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Floats

# The models that can answer each kind of call, best first.
GENERATING = (Task.GENERATE,)
EMBEDDING = (Task.EMBED,)
SCORING = (Task.SCORE, Task.EMBED)  # an embedder scores by cosine
ANY_TASK = tuple(Task)

_USES = {
    Task.GENERATE: "generates text (/v1/chat/completions, Generate in gRPC, or generate())",
    Task.EMBED: "makes embeddings (/v1/embeddings, Embed in gRPC, or embed())",
    Task.SCORE: "scores documents (/v1/rerank, /v1/score, Rerank in gRPC, or LLM.score())",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingInput(PoolingParams):
    """One call to embed or to score, as plain, unchecked values."""

    texts: Sequence[str | Sequence[int]]  # to embed; with `queries`, the documents to score
    queries: Sequence[str] | None = None  # one for all the documents, or one for each
    # The rest are as in `GenerateInput`.
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    request_id: str = ""
    tenant: str = ""
    weight: float = 1.0
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "right"

    @property
    def tasks(self) -> tuple[Task, ...]:
        return EMBEDDING if self.queries is None else SCORING


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class PoolingResult:
    values: Floats  # [texts, dimensions] of embeddings, or [documents] of scores
    usage: Usage
    model: str
    identity: str

    def ranking(self, top_n: int) -> list[tuple[int, float]]:
        """The best documents' places and scores; all of them if `top_n` is 0. Ties keep order."""
        ranked = sorted(enumerate(self.values.tolist()), key=lambda each: -each[1])
        return ranked[: top_n or None]


def fields_of(params: object) -> dict[str, Any]:
    """The part of a `PoolingInput` that a Python caller's `pooling_params` gives."""
    if not isinstance(params, PoolingParams | None):
        raise checks.wrong_type("pooling_params", "one PoolingParams", params)
    return asdict(params) if params else {}


def count_ids(field: str, given: object) -> int:
    """Of an input that is no string. A table's missing text comes as None or NaN."""
    if not isinstance(given, Sized) or isinstance(given, bytes):
        raise checks.wrong_type(field, "a string or a list of token ids", given)
    return len(given)


def check_task(model_spec: ModelSpec, tasks: Sequence[Task]) -> None:
    if model_spec.task not in tasks:
        raise wrong_task([model_spec], tasks)


def wrong_task(model_specs: Iterable[ModelSpec], tasks: Sequence[Task]) -> InvalidRequest:
    """Says what these models are for, none of which has one of the tasks."""
    uses = sorted({f"{each.name} {_USES[each.task]}" for each in model_specs})
    wanted = _USES[tasks[0]].partition(" (")[0]
    return InvalidRequest("model", f"this call needs a model that {wanted}, but {'; '.join(uses)}")
