"""Reads a request's body into its schema, and notes the fields that the schema does not know."""

from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from octavo_core.api.limits import MAX_LABEL_CHARS
from router.api.notices import IgnoredFieldPolicy, Notices
from router.api.schema import Fields, JsonObject, unknown_fields
from router.dispatch import Dispatcher
from router.http.body import parse_object, read_body, validate

F = TypeVar("F", bound=Fields)

INLINE_BODY_BYTES = 32_768  # a smaller body is parsed faster than it is handed to a thread


class Receiver:
    def __init__(self, dispatcher: Dispatcher, policy: IgnoredFieldPolicy) -> None:
        self._dispatcher = dispatcher
        self._policy = policy

    async def receive(
        self, http: Request, shape_of: Callable[[JsonObject], type[F]]
    ) -> tuple[F, Notices]:
        notices = Notices(self._policy, http.scope["path"])
        exchange = http.state.exchange

        def parse(body: bytearray) -> F:
            document = parse_object(body)
            if isinstance(label := document.get("request_id"), str):  # even if it is refused
                exchange.label = label[:MAX_LABEL_CHARS]
            request = validate(document, shape_of(document))
            notices.ignore(unknown_fields(request))
            return request

        body = await read_body(http)
        exchange.stages.enter("parse")
        http.state.size = size = len(body)  # of the jobs that it leads to
        if size <= INLINE_BODY_BYTES:
            return parse(body), notices
        tenant = exchange.key.tenant
        return await self._dispatcher.offload(parse, body, size=size, tenant=tenant), notices
