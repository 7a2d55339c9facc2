"""How many steps a plan covers, and how many plans are in flight.

Both keep the device busy, and both stand between it and a new request. So they are as small as
will do, going by what was measured: the time of a step from results, and the round trip by the
driver. A new request finds at most two plans and `MARGIN_SECONDS` of work ahead of it.
"""

import math
from collections import deque
from itertools import islice
from typing import NamedTuple

from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.settings.scheduler import MAX_PLANS_IN_FLIGHT, PlannerSettings

PLAN_SECONDS = 0.003  # the most work in a plan of several steps
MARGIN_SECONDS = 0.001  # of work in flight beyond the round trip, for jitter and the launch
SLACK_SHARE = 0.85  # of a step's expected time, for which the plan after it may be put off
MIN_SLACK_SECONDS = 0.005
ROUND_TRIPS = 16  # that are remembered
FIXED_CONTEXT = 1024  # the fixed part of a step takes at least as long as attending to this many


class _InFlight(NamedTuple):
    tokens: int  # in each step
    context: int  # the summed lengths of its requests if they all decode, or else 0
    steps: int
    encodes: bool  # images, so that its time says nothing of its tokens', nor theirs of its own


class Pacing:
    """It is told of each plan that computes something, and of its result, in order."""

    def __init__(self, spec: ReplicaSpec, settings: PlannerSettings) -> None:
        # A pipeline needs a plan in every stage and one on the way.
        stages = spec.pp_size + 1 if spec.pp_size > 1 else 1
        self._least_plans = max(settings.plan_window or 2, stages)
        fixed = settings.plan_window or spec.pp_size > 1
        self._most_plans = self._least_plans if fixed else MAX_PLANS_IN_FLIGHT
        # A pipeline's tokens pass through the scheduler, and drafts are chosen step by step.
        single = spec.pp_size > 1 or spec.spec_tokens
        self.most_steps = 1 if single else settings.max_plan_steps
        self._in_flight: deque[_InFlight] = deque()
        self._step_seconds: dict[int, float] = {}  # the latest, by the bit length of its tokens
        self._step_tokens: dict[int, int] = {}  # of those steps
        self._may_put_off = not fixed
        self._decode: tuple[_InFlight, float] | None = None  # the latest such plan, and its step
        self._round_trips = deque([0.0], maxlen=ROUND_TRIPS)

    @property
    def round_trip(self) -> float:
        """The upper quartile, so that one stall does not lengthen the queue on the device."""
        return sorted(self._round_trips)[3 * (len(self._round_trips) - 1) // 4]

    def observe_round_trip(self, seconds: float) -> None:
        self._round_trips.append(seconds)

    def has_room(self) -> bool:
        """Whether to plan again: until the work behind the oldest plan outlasts a round trip."""
        if len(self._in_flight) < self._least_plans:
            return True
        if len(self._in_flight) >= self._most_plans or not (round_trip := self.round_trip):
            return False
        behind = sum(self._expected_seconds(plan) for plan in islice(self._in_flight, 1, None))
        return behind < round_trip + MARGIN_SECONDS

    def _expected_seconds(self, plan: _InFlight) -> float:
        if plan.encodes:
            return math.inf
        return plan.steps * self._step_seconds.get(plan.tokens.bit_length(), math.inf)

    def slack(self) -> float:
        """How long after the start of the only plan in flight the next is still in time.

        Made at once, it would put a whole step more between a new request and the device.
        """
        if len(self._in_flight) != 1 or not self._may_put_off:
            return 0.0
        tokens = self._in_flight[0].tokens
        if (size := tokens.bit_length()) not in self._step_seconds:
            return 0.0
        expected = self._step_seconds[size] * min(1, tokens / self._step_tokens[size])
        slack = SLACK_SHARE * expected - self.round_trip - MARGIN_SECONDS
        return slack if slack >= MIN_SLACK_SECONDS else 0.0

    def steps(self, requests: int, context: int) -> int:
        """For a plan in which every entry decodes. `context` is the sum of their lengths."""
        if self._decode is None:
            return 1
        measured, seconds = self._decode
        # A step's time is part fixed, part by request and part by context, so this bounds it.
        growth = (FIXED_CONTEXT + context) / (FIXED_CONTEXT + measured.context)
        seconds *= max(1, requests / measured.tokens, growth)
        return max(1, min(self.most_steps, int(PLAN_SECONDS / seconds)))

    def planned(self, tokens: int, context: int, steps: int, encodes: bool = False) -> None:
        self._in_flight.append(_InFlight(tokens, context, steps, encodes))

    def completed(self, device_seconds: float) -> None:
        plan = self._in_flight.popleft()
        if (seconds := device_seconds / plan.steps) > 0 and not plan.encodes:
            self._step_seconds[plan.tokens.bit_length()] = seconds
            self._step_tokens[plan.tokens.bit_length()] = plan.tokens
            if plan.context:
                self._decode = plan, seconds
