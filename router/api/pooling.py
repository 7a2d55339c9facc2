"""What the routes of pooling models share: their common fields, and the running of a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import Field
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from octavo_core.api.checks import aliased
from octavo_core.api.pooling import PoolingInput, PoolingResult
from router.admission.exchange import Exchange
from router.api.body_sender import HeldResponse
from router.api.endpoint import Caller, request_id_headers
from router.api.generation import CallFields
from router.api.notices import Notices
from router.api.response import WorkingResponse
from router.api.schema import UNSUPPORTED
from router.dispatch import Dispatcher


class PoolingFields(CallFields):
    ignored = frozenset({"user"})
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "mm_processor_kwargs": ({},),
        "chat_template_kwargs": ({},),
    }
    refused: ClassVar = {
        "chat_template": UNSUPPORTED,
        "chat_template_kwargs": "is not supported on this route; use instruction",
    }

    instruction: str | None = Field(None, description="In place of the model's default prompt.")
    use_activation: bool | None = Field(
        None, description="Normalise an embedding, or squash a score. By default as the model does."
    )
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut.")

    def as_input(self, request_id: str, **own: Any) -> PoolingInput:
        shared = {name: getattr(self, name) for name in PoolingFields.model_fields}
        shared["request_id"] = request_id
        del shared["unknown"]
        return PoolingInput(**shared | own)


F = TypeVar("F", bound=PoolingFields)


@dataclass(frozen=True, slots=True)
class PoolingJob:
    input: PoolingInput
    reply: Callable[[PoolingResult], object]  # runs in a thread, and gives the body's JSON
    aliases: Mapping[str, str] = field(default_factory=dict)  # as in `Job`
    value_bytes: int = 0  # what the body takes for each value of a vector


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingEndpoint(Generic[F]):
    name: str
    paths: tuple[str, ...]  # the first is in the OpenAPI document; the others are vLLM's aliases
    schema: type[F]
    example: dict[str, Any]
    response_schema: type
    translate: Callable[[F, Caller], PoolingJob]


class PoolingResponse(WorkingResponse):
    def __init__(
        self, dispatcher: Dispatcher, job: PoolingJob, notices: Notices, exchange: Exchange
    ) -> None:
        super().__init__(dispatcher, exchange)
        self._job = job
        self._notices = notices

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, exchange = self._job, self._exchange
        if exchange.key.overrules(job.input.priority):
            self._notices.ignore(["priority"])
        with aliased(job.aliases):
            body = await self._dispatcher.pool(
                job.input, exchange, lambda result: to_json(job.reply(result)), job.value_bytes
            )
        headers = request_id_headers(exchange.request_id) | self._notices.report()
        response = HeldResponse(body, headers | exchange.rate_headers, self._dispatcher, exchange)
        await response(scope, receive, send)
