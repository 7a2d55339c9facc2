"""The step loop of `LLM`: the scheduler's planner and the worker's engine with no network between.

As on a server, a plan may cover several steps, and plan n+1 is launched before plan n is read, so
the device never waits for Python.
"""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from queue import Empty, Queue

from gpu_worker.engine import Engine, LaunchedStep
from octavo.blocking_call import interrupt_handler
from octavo_core.errors import RequestFailed
from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.frontend.phases import PhaseLog
from octavo_core.protocol.kv_transfer import KVReport
from octavo_core.protocol.request import End
from octavo_core.settings.scheduler import PlannerSettings
from scheduler_svc.core.planner import Planner

# Told after each plan how many choices have ended and how many tokens have been generated in it.
Report = Callable[[int, int], None]

KV_WAIT_SECONDS = 0.05


class OfflineLoop:
    def __init__(self, engine: Engine, settings: PlannerSettings) -> None:
        self._engine = engine
        self._planner = Planner(engine.spec, settings, publishes=False)
        self._by_priority = settings.scheduling_policy == "priority"
        self._steps: deque[LaunchedStep] = deque()
        self._live: dict[int, OutputProcessor] = {}
        self._request_ids = count()
        self._kv_reports: Queue[KVReport] = Queue()
        if engine.kv_connector:
            engine.kv_connector.attach(self._kv_reports.put)
        self.broken = False  # something was raised in mid-step, so no state can be trusted

    def run(
        self, calls: Sequence[Prepared], report: Report, arrived: float
    ) -> list[list[OutputProcessor]]:
        """Generate every choice of every call. Ctrl-C abandons them and leaves the loop usable."""
        now = time.monotonic()
        choices = [
            [OutputProcessor(call, i, now) for i in range(len(call.requests))] for call in calls
        ]
        # Those of one adapter together, or few at a time might have a slot.
        order = sorted(range(len(calls)), key=lambda i: calls[i].requests[0].adapter)
        if self._by_priority:  # the planner can rank only those that it has been given
            order.sort(key=lambda i: calls[i].requests[0].priority)
        backlog = deque(choice for i in order for choice in choices[i])
        for choice in backlog:
            choice.log = PhaseLog(arrived, now)
        try:
            with _interrupts_deferred() as deliver_interrupt:
                while backlog or not self._planner.idle:
                    self.broken = True
                    self._submit(backlog)
                    ended, tokens = self._step()
                    self.broken = False
                    report(ended, tokens)
                    deliver_interrupt()
        finally:
            if not self.broken:  # steps still in flight are read, and dropped, by the next run
                for request_id in self._live:
                    self._planner.abort(request_id)
            self._live.clear()
        return choices

    def _submit(self, backlog: deque[OutputProcessor]) -> None:
        """Keep enough waiting to fill the batch. The planner's queue is bounded; this is not."""
        spec = self._planner.spec
        while backlog and len(self._live) < 2 * spec.max_num_seqs:
            choice = backlog[0]
            request = choice.attempt(next(self._request_ids), spec.id, "offline", time.monotonic())
            self._planner.submit([request])
            for update in self._planner.take_updates():  # there is one only if it was refused
                if update.end is End.REFUSED and self._live:
                    return
                raise RequestFailed(update.error)
            self._live[request.id] = backlog.popleft()

    def _step(self) -> tuple[int, int]:
        while (plan := self._planner.plan()) or self._do_tasks() or self._exchange_kv():
            if plan:
                self._steps.append(self._engine.launch(plan))
        ended, _ = self._deliver()  # only requests whose adapter or image could not be read
        if not self._steps:
            if self._engine.kv_connector and not self._planner.idle:
                self._engine.check()  # a rank that has died reports nothing
                with suppress(Empty):  # all wait for their KV; Ctrl-C must not
                    self._planner.take_kv_report(self._kv_reports.get(timeout=KV_WAIT_SECONDS))
            return ended, 0
        self._planner.complete(self._steps.popleft().result())
        self._planner.kv_cache.published.take_changes()  # there is no registry to tell
        more, tokens = self._deliver()
        return ended + more, tokens

    def _do_tasks(self) -> bool:
        """Returns whether the planner wanted adapters or images. Steps in flight go on."""
        for fetch in (fetches := self._planner.adapters.take_fetches()):
            assert self._engine.adapters
            self._planner.adapter_fetched(fetch, self._engine.adapters.fetch(fetch).error)
        for file, _ in (images := self._planner.images.take_tasks()):
            assert self._engine.images
            self._planner.image_prepared(file.digest, self._engine.images.prepare(file))
        return bool(fetches or images)

    def _exchange_kv(self) -> bool:
        """Pass on the planner's queries and the connector's reports. Returns whether any came."""
        if not (connector := self._engine.kv_connector):
            return False
        for query in self._planner.take_kv_queries():
            connector.ask(query)
        reports = [self._kv_reports.get() for _ in range(self._kv_reports.qsize())]
        for report in reports:
            self._planner.take_kv_report(report)
        return bool(reports)

    def _deliver(self) -> tuple[int, int]:
        now, ended, tokens = time.monotonic(), 0, 0
        batch = self._planner.take_updates()
        for entry, update in enumerate(batch):
            if (choice := self._live.get(update.request_id)) is None:
                continue  # a stop string in an earlier step of the same plan has ended it
            tokens += len(update.token_ids)
            only_tokens = entry not in batch.details and not update.drafted
            if only_tokens and choice.append(update.offset, update.token_ids):
                continue
            if update.end is End.NO_ADAPTER:  # there is no other replica to try
                update.end = End.FAILED
            choice.feed(update, now)
            if choice.finished:
                ended += 1
                del self._live[update.request_id]
                self._planner.abort(update.request_id)  # it knows nothing of stop strings
        return ended, tokens


@contextmanager
def _interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Hold Ctrl-C until the yielded function is called. A second Ctrl-C does not wait.

    Python would raise it between any two instructions, leaving the planner and the engine at
    odds about which plans have run.
    """
    if (usual := interrupt_handler()) is None:
        yield lambda: None
        return
    held = False

    def hold(*_: object) -> None:
        nonlocal held
        if held:
            deliver()
        else:
            held = True

    def deliver() -> None:
        nonlocal held
        if held:
            held = False
            usual(signal.SIGINT, None)

    signal.signal(signal.SIGINT, hold)
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, usual)
    deliver()
