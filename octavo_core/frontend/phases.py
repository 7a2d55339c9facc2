"""Where one choice's time goes. Every moment belongs to one phase, so they add up to the whole.

There is no clock here: whoever drives the choice tells it the time.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from octavo_core.api.call import Receipt
from octavo_core.protocol.request import Request, Update

# In "route" no replica has the choice: one is being chosen, or none can take it.
PhaseName = Literal["route", "queue", "prefill", "decode"]

# A choice can be preempted without end. Its first and its latest phases are kept, half each.
MAX_PHASES = 32
OTHER_KEY = "other_key"  # among the waits, and it overlaps the others
KV_LOAD = "kv_load"
IMAGE = "image"


class WaitClock:
    """For how long each reason has held one replica's queue, going by its load reports.

    A request's wait is the difference of two readings, so nobody visits it while it waits.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}  # by reason
        self._led: dict[str, float] = {}  # by tenant: the time for which it was next in line
        self._held = 0.0
        self._reason = self._tenant = ""
        self._since = 0.0

    def report(self, blocked_by: str, next_tenant: str, now: float) -> None:
        self._advance(now)
        self._reason, self._tenant = blocked_by, next_tenant

    def read(self, tenant: str, now: float) -> dict[str, float]:
        self._advance(now)
        return {**self._seconds, OTHER_KEY: self._held - self._led.get(tenant, 0.0)}

    def _advance(self, now: float) -> None:
        seconds, self._since = now - self._since, now
        if self._reason:
            self._seconds[self._reason] = self._seconds.get(self._reason, 0.0) + seconds
        if self._reason not in ("", KV_LOAD, IMAGE):  # no key waits behind another's load or file
            self._held += seconds
            self._led[self._tenant] = self._led.get(self._tenant, 0.0) + seconds


class CacheHit(NamedTuple):
    """The tokens that an admission found cached, and those among them that had to be loaded."""

    cached: int = 0
    restored: int = 0  # from the replica's host memory or disk
    transferred: int = 0  # from another replica

    def within(self, tokens: int) -> "CacheHit":
        cached = min(self.cached, tokens)
        transferred = min(self.transferred, cached)
        return CacheHit(cached, min(self.restored, cached - transferred), transferred)


@dataclass(slots=True)
class Phase:
    name: PhaseName
    start: float  # in seconds since the request arrived
    seconds: float
    replica: str
    route_reason: str
    ended_by: str  # "preempted" or an `End`, if it was cut short
    cached_tokens: int | None  # of a prefill
    waits: dict[str, float]  # of a queue: seconds, by what held the replica's queue meanwhile
    restored_tokens: int = 0  # of the cached ones
    transferred_tokens: int = 0


class PhaseLog:
    def __init__(self, arrived: float, now: float) -> None:
        self.phase: PhaseName = "route"
        self.prepare_seconds = now - arrived
        self.has_started = False  # on any replica, a prefill replica included
        self.first_hit: CacheHit | None = None
        self.first_token_seconds: float | None = None  # since the arrival
        self.stopped_at: float | None = None
        self.preemptions = self.migrations = self.drafted = self.accepted = 0
        self.omitted = 0  # phases
        self._arrived = arrived
        self._since = now
        self._seconds = {"route": 0.0, "queue": 0.0, "prefill": 0.0, "decode": 0.0}
        self._phases: list[Phase] = []
        self._replica = self._route_reason = self._tenant = ""
        self._attempt_ran = False
        self._found = CacheHit()  # at the latest admission
        self._credited = CacheHit()  # what the caller is told
        self._clock: WaitClock | None = None
        self._reading: dict[str, float] = {}  # when it last joined a queue

    def attempt(
        self, replica: str, route_reason: str, tenant: str, clock: WaitClock | None, now: float
    ) -> None:
        self._leave(now)
        self._replica, self._route_reason = replica, route_reason
        self._tenant, self._clock = tenant, clock
        self.migrations += self._attempt_ran  # leaving a queue moves no work
        self._attempt_ran = False
        self._join_queue(now)

    def record(self, update: Update, now: float) -> None:
        if update.cached_tokens is not None:
            found = update.cached_tokens, update.restored_tokens, update.transferred_tokens
            self._admit(CacheHit(*found), now)
        if update.token_ids and self.phase != "decode":
            self._run("decode", now)
            if self.first_token_seconds is None:
                self.first_token_seconds = now - self._arrived
        if update.drafted:
            self.drafted += update.drafted
            self.accepted += max(0, len(update.token_ids) - 1)
        if update.preempted:
            self.preemptions += 1
            self._leave(now, "preempted")
            self._join_queue(now)

    def take_back(self, end: str, now: float) -> None:
        """Its replica has let go of it unfinished."""
        self._leave(now, end)
        self.phase = "route"

    def stop(self, now: float) -> None:
        if self.stopped_at is None:
            self._leave(now)
            self.stopped_at = now

    def hit(self, prompt_tokens: int) -> CacheHit:
        """As the caller is told it, in usage and in the receipt."""
        return self._credited.within(prompt_tokens)

    def phases(self, now: float) -> list[Phase]:
        """In order, with the one under way."""
        return self._phases if self.stopped_at is not None else [*self._phases, self._current(now)]

    def totals(self, now: float) -> tuple[float, float, float]:
        """Seconds of queue, prefill and decode. To wait for a replica is to queue."""
        seconds = self._seconds
        if self.stopped_at is None:
            seconds = seconds | {self.phase: seconds[self.phase] + now - self._since}
        return seconds["route"] + seconds["queue"], seconds["prefill"], seconds["decode"]

    def receipt(self, request: Request, identity: str, now: float, adapter: str = "") -> Receipt:
        self.stop(now)
        queue, prefill, decode = self.totals(now)
        hit = self.hit(len(request.prompt))
        return Receipt(
            seed=request.sampling.seed,
            replica=self._replica,
            route_reason=self._route_reason,
            prepare_seconds=self.prepare_seconds,
            queue_seconds=queue,
            prefill_seconds=prefill,
            decode_seconds=decode,
            preemptions=self.preemptions,
            migrations=self.migrations,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            restored_tokens=hit.restored,
            transferred_tokens=hit.transferred,
            request_id=request.label,
            system_fingerprint=identity,
            adapter=adapter,
        )

    def _join_queue(self, now: float) -> None:
        self.phase = "queue"
        if self._clock:
            self._reading = self._clock.read(self._tenant, now)

    def _admit(self, found: CacheHit, now: float) -> None:
        # After a preemption it finds its own blocks, which saved the caller nothing. So the first
        # admission counts, unless a later replica has taken the KV over from another.
        self.has_started = True
        if self.first_hit is None:
            self.first_hit = self._credited = found
        elif found.transferred and not self._attempt_ran:
            self._credited = found._replace(cached=max(found.cached, self._credited.cached))
        self._run("prefill", now)
        self._found = found
        # Most loads end between two load reports. What nothing else explains was spent on this one.
        if (found.restored or found.transferred) and (queue := self._phases[-1]).name == "queue":
            others = sum(queue.waits[each] for each in queue.waits.keys() - {KV_LOAD, OTHER_KEY})
            if queue.seconds > others:
                queue.waits[KV_LOAD] = queue.seconds - others

    def _run(self, phase: PhaseName, now: float) -> None:
        self._leave(now)
        self.phase, self._attempt_ran = phase, True

    def _leave(self, now: float, ended_by: str = "") -> None:
        self._phases.append(self._current(now, ended_by))
        if len(self._phases) > MAX_PHASES:
            del self._phases[MAX_PHASES // 2]
            self.omitted += 1
        self._seconds[self.phase] += now - self._since
        self._since = now

    def _current(self, now: float, ended_by: str = "") -> Phase:
        name = self.phase
        placed = name != "route"
        found = self._found if name == "prefill" else None
        return Phase(
            name,
            self._since - self._arrived,
            now - self._since,
            self._replica if placed else "",
            self._route_reason if placed else "",
            ended_by,
            found.cached if found else None,
            self._waits(now) if name == "queue" else {},
            found.restored if found else 0,
            found.transferred if found else 0,
        )

    def _waits(self, now: float) -> dict[str, float]:
        reading = self._clock.read(self._tenant, now) if self._clock else {}
        # The difference of two sums of the same seconds need not be exactly 0.
        return {
            reason: waited
            for reason, seconds in reading.items()
            if (waited := seconds - self._reading.get(reason, 0.0)) > 1e-6
        }
