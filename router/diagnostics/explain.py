"""GET /explain: a request's record, from whichever of the router's processes has it."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request

from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.errors import Unauthenticated
from octavo_core.runtime.probes import ProbeQuery, ProbeReply
from router.diagnostics.scrape import fetch_all
from router.dispatch import Dispatcher
from router.keys import KEY_HEADERS, secret_in
from router.records.record import RECORDS, RequestRecord
from router.records.recorder import latest
from router.records.sentences import sentences

PRIVATE_PATH = "/records"

RequestId = Annotated[
    str,
    Query(min_length=1, max_length=MAX_LABEL_CHARS, description="A reply's id or X-Request-Id."),
]


@dataclass(frozen=True, slots=True)
class Explained:
    text: list[str]
    record: RequestRecord


@dataclass(frozen=True, slots=True)
class Explanation:
    requests: list[Explained]  # newest first; an id need not be unique
    silent_processes: list[int]  # of --api-server-count; they may hold more


def explain_route(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/explain")
    async def explain(http: Request, request_id: RequestId) -> Explanation:
        """Where a request's time went and what held it back. A key sees only its own."""
        found = dispatcher.recorder.find(request_id, http.state.exchange.key)
        query = urlencode({"request_id": request_id})
        urls = dispatcher.process.urls_of_others(f"{PRIVATE_PATH}?{query}")
        shown = [
            (name, value)
            for name, value in http.headers.raw
            if name.decode("latin-1") in KEY_HEADERS
        ]
        texts = dict(zip(urls, await fetch_all(dispatcher, urls.values(), shown), strict=True))
        for text in filter(None, texts.values()):
            found += RECORDS.validate_json(text)
        return Explanation(
            [Explained(sentences(record), record) for record in latest(found)],
            [number for number, text in texts.items() if text is None],
        )

    return routes


def own_records(dispatcher: Dispatcher, query: ProbeQuery) -> ProbeReply:
    """For another process. Any program on this machine can ask, so the key is checked again."""
    try:
        key = dispatcher.admission.keyring.find(secret_in(query.header))
    except Unauthenticated as error:
        return ProbeReply(401, f"{error}\n".encode())
    found = dispatcher.recorder.find(query.parameters.get("request_id", ""), key)
    return ProbeReply(200, RECORDS.dump_json(found), "application/json")
