"""The scheduler's end of a stream: what it knows of one replica, or of one router.

Nothing here waits for the network. Messages are left in an outbox that the stream's own task
empties, so a slow peer delays nobody else.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

import numpy as np

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.plan import Plan
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Request, Submission, Update
from octavo_core.protocol.step_stats import ReplicaRecord
from octavo_core.protocol.updates import REQUEST_ID_LIMIT, UpdateBatch
from scheduler_svc.claims import Claims
from scheduler_svc.core.planner import Planner
from scheduler_svc.image_memory import HeldImages
from scheduler_svc.links.adapter_link import AdapterLink
from scheduler_svc.links.image_link import ImageLink
from scheduler_svc.links.kv_link import KVLink
from scheduler_svc.links.outbox import Outbox
from scheduler_svc.stats.recorder import Recorder, summarize

# In one message, so that the backlog of a router that lags is not encoded, or read, all at once.
MAX_UPDATES = 8192

SHARED_SECONDS = 600.0  # for which a replica counts as shared after requests of two API keys
TIMER_SECONDS = 0.001  # a timer is no more exact than this


class ReplicaStream:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.id = planner.spec.id
        self.recorder = Recorder(planner)
        self.claims = Claims()
        self.adapters = AdapterLink(planner)
        self.images = ImageLink(planner)
        self.kv = KVLink(planner)
        self.attached_at = time.time()
        self.silent_seconds = 0.0  # since its last message of any kind
        self.stalled_seconds = 0.0  # since its last result, while it had a plan to run
        self.drain_seconds: float | None = None  # left, once it is draining
        self._plans: Outbox[pb.Plan] = Outbox()  # bounded by the window
        self._sent_at: deque[float] = deque()  # of the plans in flight
        self._answered_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._last_tenant: str | None = None
        self._shared_until = 0.0

    def load(self) -> Load:
        return replace(self.planner.load(), draining=self.drain_seconds is not None)

    async def record(self, seconds: float, most_steps: int) -> ReplicaRecord:
        now = time.time()
        steps = self.recorder.steps(since=now - seconds)
        first = max(0, len(steps["ended"]) - most_steps)
        return ReplicaRecord(
            spec=self.planner.spec,
            load=self.load(),
            cached_blocks=self.planner.kv_cache.cached_blocks,
            age_seconds=now - self.attached_at,
            unanswered_seconds=self.stalled_seconds,
            summary=await asyncio.to_thread(summarize, steps),  # plans must not wait for it
            steps={name: column[first:] for name, column in steps.items()},
            kv=self.recorder.kv.summarize(seconds),
        )

    def send(self, plan: Plan) -> None:
        self._sent_at.append(time.monotonic())
        self.kv.note_plan(plan)
        self._plans.put(codec.encode_plan(plan))

    def answered(self) -> float:
        """The oldest plan in flight has its result. Returns the seconds since it was sent."""
        self._answered_at = time.monotonic()
        return self._answered_at - self._sent_at.popleft()

    def note_tenant(self, tenant: str) -> None:
        if self._last_tenant not in (None, tenant):
            self._shared_until = time.monotonic() + SHARED_SECONDS
        self._last_tenant = tenant

    def puts_off_planning(self, resume: Callable[["ReplicaStream"], None]) -> bool:
        """Whether the next plan should wait for the end of a long step. If so it calls `resume`.

        A wrong guess idles the device for a round trip, so only a replica that keys share does it.
        """
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (now := time.monotonic()) > self._shared_until:
            return False
        if not (slack := self.planner.pacing.slack()):
            return False
        if (delay := max(self._sent_at[0], self._answered_at) + slack - now) < TIMER_SECONDS:
            return False
        self._timer = asyncio.get_running_loop().call_later(delay, resume, self)
        return True

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._plans.close()
        self.kv.queries.close()

    def messages(self) -> AsyncIterator[pb.Plan]:
        return self._plans.messages()


class RouterStream:
    def __init__(self, number: int) -> None:
        self.number = number
        self.placements: dict[int, ReplicaStream] = {}  # by the router's id for each request
        self.images: dict[int, HeldImages] = {}  # likewise
        self.submissions_seen = 0
        self._updates: deque[UpdateBatch] = deque()
        self._replicas: pb.ReplicaList | None = None
        self._loads: pb.Loads | None = None
        self._adapters: dict[str, pb.ReplicaAdapters] = {}  # by replica
        self._closed = False
        self._wake = asyncio.Event()

    def send_updates(self, batch: UpdateBatch) -> None:
        for update in batch.details.values():
            if update.end:
                self.forget(update.request_id)
        self._updates.append(batch)
        self._wake.set()

    def forget(self, request_id: int) -> ReplicaStream | None:
        """Returns where the request was, if it was still open."""
        if held := self.images.pop(request_id, None):
            held.release()
        return self.placements.pop(request_id, None)

    def turn_away(self, requests: Iterable[Request], end: End, error: str = "") -> None:
        updates = [Update(each.id, len(each.output), end=end, error=error) for each in requests]
        self.send_updates(UpdateBatch.of(updates))

    def decode_submissions(self, message: pb.FromRouter) -> list[Submission]:
        """One that cannot be decoded is failed here, and harms no other."""
        submissions = []
        for each in message.submissions:
            if any(choice.id >= REQUEST_ID_LIMIT for choice in each.choices):
                raise ValueError(f"a router's ids for requests must lie below {REQUEST_ID_LIMIT}")
            try:
                requests = codec.decode_submission(each)
            except ValueError as error:
                self.submissions_seen += 1
                reason = f"its scheduler cannot read it: {error}"
                failed = [
                    Update(choice.id, 0, end=End.FAILED, error=reason) for choice in each.choices
                ]
                self.send_updates(UpdateBatch.of(failed))
            else:
                submission = Submission(
                    replica_id=each.replica_id,
                    requests=requests,
                    features=frozenset(each.features[:]),
                    requeued=each.requeued,
                )
                submissions.append(submission)
        return submissions

    def set_replicas(self, replicas: pb.ReplicaList) -> None:
        self._replicas = replicas
        self._wake.set()

    def set_adapters(self, report: pb.ReplicaAdapters) -> None:
        self._adapters[report.replica_id] = report
        self._wake.set()

    def set_loads(self, loads: list[pb.Load]) -> None:
        self._loads = pb.Loads(loads=loads, submissions_seen=self.submissions_seen)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    async def messages(self) -> AsyncIterator[pb.ToRouter]:
        """Each carries what has gathered since the last one."""
        while True:
            replicas, loads, adapters = self._replicas, self._loads, self._adapters
            if self._updates or replicas is not None or loads is not None or adapters:
                self._replicas, self._loads, self._adapters = None, None, {}
                yield pb.ToRouter(
                    updates=self._take_updates(),
                    replica_list=replicas,
                    loads=loads,
                    adapters=adapters.values() or None,
                )
            elif self._closed:
                return
            else:
                self._wake.clear()
                await self._wake.wait()

    def _take_updates(self) -> pb.Updates:
        taken: list[UpdateBatch] = []
        room = MAX_UPDATES
        while self._updates and room:
            batch = self._updates.popleft()
            # Prompt logprobs can run to many megabytes, so a message has one set at most.
            scored = [entry for entry, update in batch.details.items() if update.prompt_logprobs]
            room = min(room, min(scored) + 1) if scored else room
            if len(batch) > room:
                first = np.arange(len(batch)) < room
                self._updates.appendleft(batch.select(~first))
                batch = batch.select(first)
            taken.append(batch)
            room -= len(batch)
        return codec.encode_updates(UpdateBatch.join(taken))


def send_replicas(routers: Iterable[RouterStream], specs: Iterable[ReplicaSpec]) -> None:
    """Encoded once for all routers, as are the loads."""
    encoded = pb.ReplicaList(replicas=map(codec.encode_replica, specs))
    for router in routers:
        router.set_replicas(encoded)


def send_loads(routers: Iterable[RouterStream], loads: Iterable[Load]) -> None:
    encoded = list(map(codec.encode_load, loads))
    for router in routers:
        router.set_loads(encoded)
