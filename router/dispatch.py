"""The one path of a request through the router, whichever API it came by.

`generate` admits a call, finds its model, turns it into requests, and streams what its `Placement`
brings back. Closing the stream, for whatever reason, aborts the work.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar, TypeVarTuple

from kv_registry.lookup import PrefixLookup
from octavo_core.api.call import Chat, Delta, GenerateInput
from octavo_core.api.sampling_params import grammar_field
from octavo_core.errors import Overloaded, Unavailable
from octavo_core.frontend.input_processor import Prepared, prepare
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.router import RouterSettings
from octavo_core.text.tokenizer import Tokenizer
from router.keys import Keyring
from router.metrics import RouterMetrics
from router.routing.fleet import Fleet
from router.routing.placement import ModelReplaced, Placement, Routing
from router.routing.pool import Pool

T = TypeVar("T")
Args = TypeVarTuple("Args")

TEXT_THREADS = 4
GRAMMAR_THREADS = 4
# A prompt of up to this many characters or ids takes less time to prepare than to hand to a thread.
SHORT_TEXT = 256
SHORT_TOKENS = 2048


class ServedModel(NamedTuple):
    model_spec: ModelSpec
    replicas: int


class Dispatcher:
    def __init__(self, fleet: Fleet, lookup: PrefixLookup | None, settings: RouterSettings) -> None:
        self.routing = Routing(fleet, lookup, settings)
        self.metrics = RouterMetrics()
        self.draining = False
        self.open_requests = 0
        self._fleet = fleet
        self._settings = settings
        self._keyring = Keyring(settings.api_key)
        self._placements: set[Placement] = set()
        self._idle = asyncio.Event()
        # A grammar may take seconds to compile, and plain prompts must not queue behind that.
        self._text_threads = ThreadPoolExecutor(TEXT_THREADS, "text")
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")

    @property
    def ready(self) -> bool:
        """Whether a request sent now would find a replica."""
        return not self.draining and bool(self._fleet.serving())

    def authenticate(self, key: str | None) -> str:
        """The tenant that an API key stands for. Raises `Unauthenticated`."""
        return self._keyring.tenant(key)

    def models(self) -> list[ServedModel]:
        """One entry for each identity, so during an update a name has two."""
        served = [ServedModel(pool.model, len(pool.replicas)) for pool in self._fleet.serving()]
        return sorted(served, key=lambda model: model.model_spec.name)

    async def resolve(self, name: str) -> tuple[ModelSpec, Tokenizer | None]:
        """The model of that name, or with no name the only one."""
        model_spec = (await self._pool_for(name)).model
        return model_spec, self._fleet.tokenizers.get(model_spec.tokenizer_digest)

    async def offload(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Do blocking work on text in a thread, so that no stream waits for it."""
        return await asyncio.get_running_loop().run_in_executor(self._text_threads, function, *args)

    async def generate(self, call: GenerateInput) -> AsyncGenerator[Delta, None]:
        """Stream a call's deltas. Use `contextlib.aclosing`, since closing is what aborts it.

        A call that is not admitted raises before the first delta. After that only `Unavailable`,
        `Overloaded` and `RequestFailed` can end it.
        """
        if call.request_id == "":
            call = replace(call, request_id=secrets.token_hex(8))
        crashes: Counter[int] = Counter()
        with self.metrics.meter() as meter, self.admitted(1):
            while True:
                pool = await self._pool_for(call.model)
                prepared = await self._prepare(call, pool.model)
                meter.start(pool.model.name, len(prepared.requests))
                with (
                    contextlib.suppress(ModelReplaced),
                    self._flight(pool, prepared, crashes) as placement,
                ):
                    while delta := await placement.next():
                        meter.see(delta)
                        yield delta
                    return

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
        for threads in (self._text_threads, self._grammar_threads):
            threads.shutdown(wait=False, cancel_futures=True)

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
    def _flight(self, pool: Pool, prepared: Prepared, crashes: Counter[int]) -> Iterator[Placement]:
        with self.admitted(len(prepared.requests) - 1):
            placement = Placement(self.routing, pool, prepared, crashes)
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
        pool = await self._fleet.wait_for(find, time.monotonic() + timeout)
        if pool is None:
            raise Unavailable(f"No replica became ready within {timeout:g} s (--replica-timeout).")
        return pool

    async def _prepare(self, call: GenerateInput, model_spec: ModelSpec) -> Prepared:
        arguments = call, model_spec, self._fleet.tokenizers.get(model_spec.tokenizer_digest)
        if grammar_field(call.params):
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._grammar_threads, prepare, *arguments)
        return prepare(*arguments) if _is_short(call) else await self.offload(prepare, *arguments)


def _is_short(call: GenerateInput) -> bool:
    if isinstance(call.prompt, Chat) or not isinstance(call.prompt, Sized):
        return False
    return len(call.prompt) <= (SHORT_TEXT if isinstance(call.prompt, str) else SHORT_TOKENS)
