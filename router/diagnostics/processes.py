"""How the processes of one router learn of each other, so that any can answer for them all."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial

from pydantic import TypeAdapter

from octavo_core.runtime.metrics import exposition
from octavo_core.runtime.probes import ProbeQuery, ProbeReply, health_reply, serve_probes
from router.diagnostics.explain import PRIVATE_PATH, own_records
from router.diagnostics.rate_sync import rates_reply
from router.diagnostics.scrape import fetch_all
from router.dispatch import Dispatcher
from router.metrics import Second
from router.routing.fleet import LongPrompt
from router.routing.pool import Ejection


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessState:
    ready: bool
    draining: bool
    open_requests: int
    redis_fault: str
    keys_error: str
    ejections: list[Ejection]
    failed_at: dict[str, float]  # by replica id: when it last failed a call
    unplaced: dict[str, int]  # by model name
    history: list[Second]
    long_prompts: list[LongPrompt]


_STATE = TypeAdapter(ProcessState)
_SUMMED = [field.name for field in fields(Second) if field.name not in ("time", "failures")]


@contextmanager
def serve_private_port(dispatcher: Dispatcher) -> Iterator[None]:
    """Answer for this process alone. A request to a shared port could reach any of them."""
    loop, process = asyncio.get_running_loop(), dispatcher.process

    async def call(route: Callable[[], ProbeReply]) -> ProbeReply:
        return route()

    def on_loop(route: Callable[[], ProbeReply]) -> ProbeReply:
        """The loop owns all that is read here, and a process whose loop is stuck must look it."""
        return asyncio.run_coroutine_threadsafe(call(route), loop).result()

    def records(query: ProbeQuery) -> ProbeReply:
        return on_loop(partial(own_records, dispatcher, query))

    routes: dict[str, Callable[[], ProbeReply]] = {
        "/health": lambda: health_reply(dispatcher.ready, "not ready"),
        "/health/live": lambda: health_reply(True, ""),
        "/metrics": lambda: exposition(dispatcher.metrics.registry),
        "/rates": lambda: rates_reply(dispatcher),
        "/state": lambda: ProbeReply(200, _STATE.dump_json(_own(dispatcher)), "application/json"),
    }
    threaded = {path: partial(on_loop, route) for path, route in routes.items()}
    port = process.private_ports[process.number]
    with serve_probes("127.0.0.1", port, threaded, {PRIVATE_PATH: records}):
        yield


async def read_states(dispatcher: Dispatcher) -> dict[int, ProcessState | None]:
    """By number, this process included. None for one that does not answer."""
    urls = dispatcher.process.urls_of_others("/state")
    texts = await fetch_all(dispatcher, urls.values())
    states = [None if text is None else _STATE.validate_json(text) for text in texts]
    return dict(zip(urls, states, strict=True)) | {dispatcher.process.number: _own(dispatcher)}


def joint_history(states: Iterable[ProcessState]) -> list[Second]:
    """A copy, which a thread may read while the event loop counts on."""
    by_time: dict[int, list[Second]] = {}
    for state in states:
        for second in state.history:
            by_time.setdefault(second.time, []).append(second)
    return [
        Second(
            time,
            failures=dict(sum((Counter(each.failures) for each in seconds), Counter[str]())),
            **{name: sum(getattr(each, name) for each in seconds) for name in _SUMMED},
        )
        for time, seconds in sorted(by_time.items())
    ]


def _own(dispatcher: Dispatcher) -> ProcessState:
    fleet, lookup = dispatcher.routing.fleet, dispatcher.routing.lookup
    return ProcessState(
        ready=dispatcher.ready,
        draining=dispatcher.draining,
        open_requests=dispatcher.open_requests,
        redis_fault=lookup.fault.message if lookup and lookup.fault else "",
        keys_error=dispatcher.admission.keyring.error,
        ejections=list(fleet.ejected.values()),
        failed_at={each.id: each.failed_at for each in fleet.replicas() if each.failed_at},
        unplaced={name: model.unplaced for name, model in fleet.catalog.models.items()},
        history=list(dispatcher.metrics.history),
        long_prompts=list(fleet.latest_long_prompts),
    )
