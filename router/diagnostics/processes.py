"""How the processes of one router learn of each other, so that any can answer for them all."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from typing import Any

from pydantic import TypeAdapter

from octavo_core.runtime.metrics import exposition
from octavo_core.runtime.probes import ProbeQuery, ProbeReply, health_reply, serve_probes
from router.diagnostics.explain import PRIVATE_PATH, own_records
from router.diagnostics.rate_sync import rates_reply
from router.diagnostics.scrape import fetch_all
from router.dispatch import Dispatcher
from router.metrics import Second


@dataclass(frozen=True, slots=True)
class ProcessState:
    ready: bool
    redis_unreachable: bool
    history: list[Second]


_STATE = TypeAdapter(ProcessState)
_counts = attrgetter(*(field.name for field in fields(Second) if field.name != "time"))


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
    by_time: dict[int, list[tuple[Any, ...]]] = {}
    for state in states:
        for second in state.history:
            by_time.setdefault(second.time, []).append(_counts(second))
    return [Second(time, *map(sum, zip(*by_time[time], strict=True))) for time in sorted(by_time)]


def _own(dispatcher: Dispatcher) -> ProcessState:
    lookup = dispatcher.routing.lookup
    unreachable = lookup is not None and not lookup.reachable
    return ProcessState(dispatcher.ready, unreachable, list(dispatcher.metrics.history))
