"""The one path of a request through the router, whichever API it came by.

`prepare` admits an input, finds its model and turns it into requests. `generate` streams what their
`Placement` brings back. Closing the stream, for whatever reason, aborts the work. `pool` does both
for a pooling model, whose answer comes whole.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

from kv_registry.lookup import PrefixLookup
from octavo_core.api.call import Delta, GenerateInput
from octavo_core.api.checks import aliased
from octavo_core.api.pooling import ANY_TASK, GENERATING, PoolingInput, PoolingResult, check_task
from octavo_core.errors import Unavailable
from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.pooling import finish_pooling
from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.router import RouterSettings
from octavo_core.text.tokenizer import Tokenizer
from router.admission.control import Admission
from router.admission.exchange import Exchange
from router.admission.reply_memory import POOLED_VALUE_BYTES, HeldReply, ReplyMemory, pooled_size
from router.admission.usage import CallUsage
from router.images.expander import IdentityGone
from router.keys import ANONYMOUS
from router.metrics import Meter, RouterMetrics
from router.preparer import Preparer
from router.process import ALONE, RouterProcess
from router.records.recorder import RequestRecorder
from router.routing.adapter_loader import AdapterLoader
from router.routing.attempts import History
from router.routing.fleet import Fleet
from router.routing.gauges import FleetMetrics
from router.routing.placement import ModelReplaced, Placement, Routing
from router.routing.pool import Pool, ServedModel
from router.routing.pooling_placement import PoolingPlacement
from router.threads import MEDIUM_BYTES, Threads
from router.timing import CallTiming, Stages

T = TypeVar("T")
Args = TypeVarTuple("Args")


class ResolvedModel(NamedTuple):
    model_spec: ModelSpec
    tokenizer: Tokenizer | None


@dataclass(slots=True)
class OpenCall:
    """An input that has been admitted and prepared."""

    input: GenerateInput | PoolingInput
    exchange: Exchange
    meter: Meter
    usage: CallUsage
    timing: CallTiming
    # If its model is replaced before the first token, the input is prepared again for the new one.
    pool: Pool
    prepared: Prepared

    @property
    def has_output(self) -> bool:
        return any(choice.output for choice in self.usage.choices)

    @property
    def finished(self) -> bool:
        """Whether the replicas are done with it, though its reader may not be."""
        return all(choice.finished for choice in self.usage.choices)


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
        self.metrics = RouterMetrics(lambda: fleet.adapters.served)
        self.metrics.registry.register(FleetMetrics(fleet))
        self.admission = Admission(settings, self.metrics)
        self.reply_memory = ReplyMemory(settings.max_reply_memory)
        self.recorder = RequestRecorder(fleet, self.metrics, settings)
        self.adapter_loader = AdapterLoader(fleet, settings.replica_timeout)
        self.draining = False
        self._fleet = fleet
        self._settings = settings
        self._placements: set[Placement] = set()
        self._threads = Threads()
        self.preparer = Preparer(fleet, self._threads, self.metrics, settings)

    @property
    def ready(self) -> bool:
        """Whether a request sent now would find a replica."""
        return not self.draining and bool(self._fleet.serving())

    @property
    def connected(self) -> bool:
        """Whether it should be sent traffic. With no replica it can still wait, and say why."""
        return not self.draining and self._fleet.connected

    @property
    def open_requests(self) -> int:
        return self.admission.open.total

    def models(self) -> list[ServedModel]:
        """The base models: one entry for each identity, so during an update a name has two."""
        served = [ServedModel(pool.model, len(pool.replicas)) for pool in self._fleet.serving()]
        return sorted(served, key=lambda model: model.model_spec.name)

    def adapters(self) -> list[ServedModel]:
        """In order of name: one entry for each identity of its base model that holds it."""
        pools = self._fleet.serving()
        return [
            ServedModel(pool.model, holders, spec)
            for base, spec in self._fleet.adapters.served.values()
            for pool in pools
            if pool.model.name == base and (holders := int(pool.holding(spec.digest).sum()))
        ]

    async def resolve(self, name: str, exchange: Exchange | None = None) -> ResolvedModel:
        """The model of that name or that adapter, or with no name the only one."""
        return self._model_of(await self._pool_for(name, ANY_TASK, exchange or Exchange()))

    async def offload(
        self,
        function: Callable[[*Args], T],
        *args: *Args,
        size: int = MEDIUM_BYTES,
        tenant: str = "",
    ) -> T:
        """Do blocking work in a thread, so that no stream waits for it. See `Threads.run`."""
        return await self._threads.run(function, *args, size=size, tenant=tenant)

    def hold_reply(self, exchange: Exchange) -> HeldReply:
        return HeldReply(self.reply_memory, exchange.key.tenant)

    async def wait_for_a_thread(self, given: GenerateInput, tenant: str) -> None:
        """Wait until one of the threads that would prepare this input is free."""
        await asyncio.wrap_future(self._threads.for_input(given).submit(tenant, lambda: None))

    @contextlib.asynccontextmanager
    async def prepare(
        self, given: GenerateInput | PoolingInput, exchange: Exchange | None = None
    ) -> AsyncIterator[OpenCall]:
        """Admit and prepare an input. It counts as open, and is metered, until the block ends."""
        exchange = exchange or Exchange(key=ANONYMOUS, request_id=secrets.token_hex(8))
        admission, meter = self.admission, Meter(self.metrics)
        self._note_model(given.model, _tasks_of(given), exchange)
        with (
            self.recorder.timing(exchange) as timing,
            admission.holding(exchange.key, admission.choices_of(given, exchange.prompts)),
        ):
            pool, prepared = await self._prepare(given, exchange, meter, timing.stages)
            if exchange.prompts > 1:
                timing.stages.enter("check")
            with admission.usage.counting(exchange, prepared.prompt_lengths) as usage:
                try:
                    yield OpenCall(given, exchange, meter, usage, timing, pool, prepared)
                finally:
                    exchange.answered += meter.complete

    async def generate(self, call: OpenCall) -> AsyncGenerator[Delta, None]:
        """Stream a call's deltas. Use `contextlib.aclosing`, since closing is what aborts it.

        Every prompt of its exchange must have been prepared, if the key has a token rate.
        After the first delta only `Unavailable`, `Overloaded` and `RequestFailed` can end it.
        """
        history = History()
        meter = call.meter
        pool: Pool | None
        self.admission.usage.charge_prompts(call.exchange)
        while True:
            try:
                with self._placed(call, history) as placement:
                    while delta := await placement.next():
                        meter.see(delta)
                        yield delta
                    return
            except ModelReplaced as replaced:
                pool = replaced.pool
            except Unavailable:
                if not self._may_take_a_newer_adapter(call):
                    raise
                pool = call.exchange.bound_adapter = None
            call.pool, call.prepared = await self._prepare(
                call.input, call.exchange, meter, call.timing.stages, pool
            )

    async def pool(
        self,
        given: PoolingInput,
        exchange: Exchange,
        encode: Callable[[PoolingResult], T],
        value_bytes: int = 0,
    ) -> T:
        """Embed or score. `encode` runs in a thread, and takes so many bytes for each value."""
        async with self.hold_reply(exchange) as reply, self.prepare(given, exchange) as call:
            size = pooled_size(call.prepared, POOLED_VALUE_BYTES + value_bytes)
            self.reply_memory.check("input", size, "Send fewer at a time")
            with reply.holding(size), aliased({"prompt": "input"}):  # as a key's rate names it
                await anext(self.generate(call), None)  # it has no delta, so this is all of it
            choices = call.usage.choices
            offload = partial(self.offload, size=size // POOLED_VALUE_BYTES, tenant=reply.tenant)
            finish = partial(finish_pooling, given, call.prepared, choices)
            body = await reply.encode(size, lambda: offload(lambda: encode(finish())))
            call.meter.see_pooled([each.log for each in choices], call.usage.prompt_lengths)
            return body

    async def drain(self, timeout: float) -> None:
        """Go unready, let open calls finish, and fail those that are left when time is up."""
        self.draining = True
        self._fleet.wake_waiters()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.open_requests:
                    self.admission.idle.clear()
                    await self.admission.idle.wait()
        for placement in self._placements:
            placement.fail(Unavailable("The router shut down before the end (--drain-timeout)."))
        self._fleet.close()

    def close(self) -> None:
        self._threads.close()
        self.recorder.close()

    @contextlib.contextmanager
    def _placed(self, call: OpenCall, history: History) -> Iterator[Placement]:
        kind = PoolingPlacement if call.prepared.model_spec.pooling else Placement
        placement = kind(self.routing, call.prepared, history)
        call.usage.choices = placement.choices
        call.timing.follow(call.prepared, placement.choices)
        self._placements.add(placement)
        try:
            yield placement
        finally:
            self._placements.remove(placement)
            placement.close()

    def _may_take_a_newer_adapter(self, call: OpenCall) -> bool:
        """Whether its adapter's name has changed its meaning, with nothing made of the old one."""
        bound = call.exchange.bound_adapter
        is_outdated = bound is not None and self._fleet.adapters.find(bound.name) != bound
        return is_outdated and not call.has_output and call.exchange.prompts == 1

    def _note_model(self, name: str, tasks: Sequence[Task], exchange: Exchange) -> None:
        """Only the name of a model that is known becomes a label, never what a caller wrote."""
        if adapter := self._fleet.adapters.find(name):
            exchange.model, exchange.adapter = adapter.base, adapter.name
        elif known := self._fleet.catalog.find(name, tasks):
            exchange.model = known.name

    async def _pool_for(self, name: str, tasks: Sequence[Task], exchange: Exchange) -> Pool:
        """If the name is an adapter's, this binds the exchange to the adapter's digest."""
        fleet = self._fleet

        def find() -> Pool | None:
            if self.draining:
                raise Unavailable("The router is shutting down.")
            if (adapter := exchange.bound_adapter or fleet.adapters.find(name)) is None:
                return fleet.pool_for(name, tasks)
            if pool := fleet.pool_for_adapter(adapter):
                exchange.bound_adapter, exchange.adapter = adapter, adapter.name
            return pool

        self._note_model(name, tasks, exchange)
        timeout = self._settings.replica_timeout
        base = exchange.model if exchange.adapter or not name else name
        pool = await fleet.wait_for_replica(base, find, time.monotonic() + timeout)
        if pool is None:
            known = fleet.catalog.find(base)
            replica = f"replica of {known.name}" if known else "replica"
            if exchange.adapter:
                replica += f" with adapter {exchange.adapter}"
            ejections = fleet.explain_ejections(known.name) if known else ""
            raise Unavailable(
                f"No {replica} became ready within {timeout:g} s (--replica-timeout).{ejections}"
            )
        exchange.model = pool.model.name
        check_task(pool.model, tasks)
        return pool

    async def _prepare(
        self,
        given: GenerateInput | PoolingInput,
        exchange: Exchange,
        meter: Meter,
        stages: Stages,
        pool: Pool | None = None,
    ) -> tuple[Pool, Prepared]:
        stages.enter("model")
        pool = pool or await self._pool_for(given.model, _tasks_of(given), exchange)
        adapter = exchange.bound_adapter.spec if exchange.bound_adapter else None
        try:
            model = self._model_of(pool)
            prepared = await self.preparer.prepare(given, *model, adapter, exchange, stages)
        except IdentityGone:
            return await self._prepare(given, exchange, meter, stages)
        if exchange.key.overrules(given.priority):
            prepared = replace(prepared, ignored_fields=(*prepared.ignored_fields, "priority"))
        meter.start(
            prepared.model_spec.name, len(prepared.requests), adapter.name if adapter else ""
        )
        return pool, prepared

    def _model_of(self, pool: Pool) -> ResolvedModel:
        model_spec = pool.model
        tokenizer = self._fleet.tokenizers.by_digest.get(model_spec.tokenizer_digest)
        return ResolvedModel(model_spec, tokenizer)


def _tasks_of(given: GenerateInput | PoolingInput) -> Sequence[Task]:
    return given.tasks if isinstance(given, PoolingInput) else GENERATING
