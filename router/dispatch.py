"""The one path of a request through the router, whichever API it came by.

`prepare` admits an input, finds its model and turns it into requests. `generate` streams what their
`Placement` brings back. Closing the stream, for whatever reason, aborts the work.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, TypeVarTuple

from kv_registry.lookup import PrefixLookup
from octavo_core.api.call import Delta, GenerateInput
from octavo_core.errors import Overloaded, Unavailable
from octavo_core.frontend.input_processor import Prepared, prepare
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.parsers import Parsers
from octavo_core.settings.router import RouterSettings
from octavo_core.text.tokenizer import Tokenizer
from router.keys import Keyring
from router.metrics import Meter, RouterMetrics
from router.process import ALONE, RouterProcess
from router.routing.fleet import Fleet
from router.routing.gauges import FleetMetrics
from router.routing.placement import ModelReplaced, Placement, Routing
from router.routing.pool import Pool
from router.threads import MEDIUM_BYTES, Threads, is_short

T = TypeVar("T")
Args = TypeVarTuple("Args")


class ServedModel(NamedTuple):
    model_spec: ModelSpec
    replicas: int


class ResolvedModel(NamedTuple):
    model_spec: ModelSpec
    tokenizer: Tokenizer | None


@dataclass(slots=True)
class OpenCall:
    """An input that has been admitted and prepared."""

    input: GenerateInput
    meter: Meter
    # If its model is replaced before the first token, the input is prepared again for the new one.
    pool: Pool
    prepared: Prepared


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        lookup: PrefixLookup | None,
        settings: RouterSettings,
        process: RouterProcess = ALONE,
    ) -> None:
        self.process = process
        self.routing = Routing(fleet, lookup, settings)
        self.metrics = RouterMetrics()
        self.metrics.registry.register(FleetMetrics(fleet))
        self.draining = False
        self.open_requests = 0
        self._fleet = fleet
        self._settings = settings
        self._keyring = Keyring(settings.api_key)
        self._placements: set[Placement] = set()
        self._idle = asyncio.Event()
        self._threads = Threads()

    @property
    def ready(self) -> bool:
        """Whether a request sent now would find a replica."""
        return not self.draining and bool(self._fleet.serving())

    @property
    def connected(self) -> bool:
        """Whether it should be sent traffic. With no replica it can still wait, and say why."""
        return not self.draining and self._fleet.connected

    def authenticate(self, key: str | None) -> str:
        """The tenant that an API key stands for. Raises `Unauthenticated`."""
        return self._keyring.tenant(key)

    def models(self) -> list[ServedModel]:
        """One entry for each identity, so during an update a name has two."""
        served = [ServedModel(pool.model, len(pool.replicas)) for pool in self._fleet.serving()]
        return sorted(served, key=lambda model: model.model_spec.name)

    async def resolve(self, name: str) -> ResolvedModel:
        """The model of that name, or with no name the only one."""
        return self._model_of(await self._pool_for(name))

    async def offload(
        self, function: Callable[[*Args], T], *args: *Args, size: int = MEDIUM_BYTES
    ) -> T:
        """Do blocking work in a thread, so that no stream waits for it.

        `size` is roughly the bytes that it reads or writes. It waits only for jobs of like size.
        """
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads.for_size(size), function, *args)

    async def wait_for_a_thread(self, given: GenerateInput) -> None:
        """Wait until one of the threads that would prepare this input is free."""
        await asyncio.wrap_future(self._threads.for_input(given).submit(lambda: None))

    @contextlib.asynccontextmanager
    async def prepare(self, given: GenerateInput) -> AsyncIterator[OpenCall]:
        """Admit and prepare an input. It counts as open, and is metered, until the block ends."""
        if given.request_id == "":
            given = replace(given, request_id=secrets.token_hex(8))
        with self.metrics.meter() as meter, self.admitted(1):
            yield OpenCall(given, meter, *await self._prepare(given, meter))

    async def generate(self, call: OpenCall) -> AsyncGenerator[Delta, None]:
        """Stream a call's deltas. Use `contextlib.aclosing`, since closing is what aborts it.

        After the first delta only `Unavailable`, `Overloaded` and `RequestFailed` can end it.
        """
        crashes: Counter[int] = Counter()
        meter = call.meter
        while True:
            with contextlib.suppress(ModelReplaced), self._placed(call, crashes) as placement:
                while delta := await placement.next():
                    meter.see(delta)
                    yield delta
                return
            call.pool, call.prepared = await self._prepare(call.input, meter)

    async def drain(self, timeout: float) -> None:
        """Go unready, let open calls finish, and fail those that are left when time is up."""
        self.draining = True
        self._fleet.wake_waiters()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.open_requests:
                    self._idle.clear()
                    await self._idle.wait()
        for placement in self._placements:
            placement.fail(Unavailable("The router shut down before the end (--drain-timeout)."))
        self._fleet.close()

    def close(self) -> None:
        self._threads.close()

    @contextlib.contextmanager
    def admitted(self, requests: int) -> Iterator[None]:
        """Count so many requests as open, or raise `Overloaded`."""
        limit = self._settings.max_open_requests
        if self.open_requests + requests > limit:
            raise Overloaded(
                f"The router holds its limit of {limit} requests (--max-open-requests); "
                "try again later."
            )
        self.open_requests += requests
        try:
            yield
        finally:
            self.open_requests -= requests
            if not self.open_requests:
                self._idle.set()

    @contextlib.contextmanager
    def _placed(self, call: OpenCall, crashes: Counter[int]) -> Iterator[Placement]:
        with self.admitted(len(call.prepared.requests) - 1):
            placement = Placement(self.routing, call.pool, call.prepared, crashes)
            self._placements.add(placement)
            try:
                yield placement
            finally:
                self._placements.remove(placement)
                placement.close()

    async def _pool_for(self, name: str) -> Pool:
        def find() -> Pool | None:
            if self.draining:
                raise Unavailable("The router is shutting down.")
            return self._fleet.pool_for(name)

        timeout = self._settings.replica_timeout
        pool = await self._fleet.wait_for_replica(name, find, time.monotonic() + timeout)
        if pool is None:
            known = self._fleet.catalog.find(name)
            replica = f"replica of {known.name}" if known else "replica"
            raise Unavailable(
                f"No {replica} became ready within {timeout:g} s (--replica-timeout)."
            )
        return pool

    async def _prepare(self, given: GenerateInput, meter: Meter) -> tuple[Pool, Prepared]:
        if known := self._fleet.catalog.find(given.model):
            meter.model = known.name
        pool = await self._pool_for(given.model)
        parsers = Parsers(self._settings.tool_call_parser, self._settings.reasoning_parser)
        arguments = given, *self._model_of(pool), parsers
        if is_short(given):
            prepared = prepare(*arguments)
        else:
            threads = self._threads.for_input(given)
            prepared = await asyncio.wrap_future(threads.submit(prepare, *arguments))
        meter.start(prepared.model_spec.name, len(prepared.requests))
        return pool, prepared

    def _model_of(self, pool: Pool) -> ResolvedModel:
        model_spec = pool.model
        return ResolvedModel(model_spec, self._fleet.tokenizers.get(model_spec.tokenizer_digest))
