"""How many tokens to draft for each decoding request.

A draft is a bet: it makes the step dearer, and pays a token if it is accepted. Where the device
has time to spare the stake is small, and on a busy one it is nearly a whole token. So the policy
measures both sides, from the results of steps alone, and drafts only as deep as pays:

- `AcceptanceRate` knows how often each request's drafts are proposed and accepted;
- `StepCostModel` knows what drafts add to a step, at each size of batch;
- `DraftPrefillCost` knows what a draft model takes to catch up on a request that starts to draft.

None learns while nothing is drafted, so now and then one request is *probed*. Probes and lost bets
run up a debt that gains, and a small share of every step, pay off. There is no probe in debt, and a
request starts to draft only if the expected gains would soon clear it.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.plan import Plan, StepResult
from scheduler_svc.core.request_state import RunningRequest

PROBE_SHARE = 0.01  # of the device's time
PROBE_STEPS = 4
PROBE_DRAFTS = 2
HORIZON = 16  # steps: how far ahead gains are counted on, and how long they are remembered
MARGIN = 1.05  # by which drafts must seem to beat their cost, for the estimates are rough
PAYBACK_TOKENS = 128  # within which a request's gains must repay the reading of its prompt
PLAIN_STEP_EVERY = 48  # steps, so that there is a recent one to compare with


@dataclass(slots=True)
class _Tally:
    """Sums in which older steps count for less."""

    accepted: float = 0.0
    judged: float = 0.0  # drafts up to the first rejected one; those behind it say nothing
    proposed: float = 0.0
    asked: float = 0.0
    step: int = 0

    def add(self, fade: float, accepted: int, judged: int, proposed: int, asked: int) -> None:
        self.accepted = fade * self.accepted + accepted
        self.judged = fade * self.judged + judged
        self.proposed = fade * self.proposed + proposed
        self.asked = fade * self.asked + asked

    def rates(self, weight: float, prior: tuple[float, float]) -> tuple[float, float]:
        """The chances that a draft is accepted and that one is proposed, leaning on a prior."""
        return (
            (weight * self.accepted + 2 * prior[0]) / (weight * self.judged + 2),
            (weight * self.proposed + 4 * prior[1]) / (weight * self.asked + 4),
        )


class AcceptanceRate:
    """A request's own record fades step by step into that of the whole replica."""

    FADE = 0.9  # with each step that asks for drafts for the request
    AGEING = 0.99  # with every step
    REPLICA_FADE = 0.98
    HOPE = (0.7, 1.0)  # before there is any record

    def __init__(self) -> None:
        self._replica = _Tally()
        self._requests: dict[int, _Tally] = {}

    def of(self, request_ids: Sequence[int], step: int) -> NDArray[np.float64]:
        """[requests, 2]: the chance that a draft is accepted, and that one is proposed."""
        usual = self._replica.rates(1, self.HOPE)
        rates = np.full((len(request_ids), 2), usual)
        for index, request_id in enumerate(request_ids):
            if tally := self._requests.get(request_id):
                rates[index] = tally.rates(self.AGEING ** (step - tally.step), usual)
        return rates

    def learn(self, request_id: int, step: int, asked: int, proposed: int, accepted: int) -> None:
        counts = (accepted, min(accepted + 1, proposed), proposed, asked)
        self._replica.add(self.REPLICA_FADE, *counts)
        tally = self._requests.setdefault(request_id, _Tally())
        tally.add(self.FADE * self.AGEING ** (step - tally.step), *counts)
        tally.step = step

    def forget(self, request_id: int) -> None:
        self._requests.pop(request_id, None)


@dataclass(slots=True)
class _Plain:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    step: int = 0


@dataclass(slots=True)
class _Extras:
    """What drafts have added to steps, as shares of a plain step."""

    rounds: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    # The faded sums of a least-squares line through (places, extra time).
    products: float = 0.0
    squares: float = 0.0


class StepCostModel:
    """A step with drafts costs a plain step, a *round* of the drafter for each token of the
    deepest draft, and a *place* in the batch for each draft. Prices are shares of a plain step.
    """

    FADE = 0.9

    def __init__(self) -> None:
        self.pads = False  # the replica also computes the places that got no draft
        self._plain: dict[int, _Plain] = defaultdict(_Plain)
        self._extras: dict[int, _Extras] = defaultdict(_Extras)
        self._prompt_seconds = self._prompt_tokens = 0.0

    def _plain_for(self, requests: int) -> _Plain:
        return self._plain[round(4 * math.log2(requests))]

    def plain_seconds(self, requests: int) -> float | None:
        recent = self._plain_for(requests).seconds
        return median_low(recent) if recent else None

    def plain_age(self, requests: int, step: int) -> int:
        return step - self._plain_for(requests).step

    def round(self, requests: int) -> float | None:
        # The lower quartile, for some steps also catch a draft model up on a prompt.
        recent = sorted(self._extras[requests.bit_length()].rounds)
        return recent[len(recent) // 4] if recent else None

    def place(self, requests: int, plain_seconds: float) -> float:
        # A few places in a large batch vanish in the noise. Until many have been measured, take
        # a place to cost what a prompt token does, and at most what a request does.
        guess = 1 / requests
        if self._prompt_tokens:
            guess = min(guess, self._prompt_seconds / self._prompt_tokens / plain_seconds)
        extras, weight = self._extras[requests.bit_length()], 2 * requests**2
        return max(extras.products + weight * guess, 0) / (extras.squares + weight)

    def learn(self, plan: Plan, result: StepResult, step: int) -> None:
        requests, seconds = len(plan.rows), result.device_seconds - result.draft_seconds
        places = int(result.drafted.sum()) + result.empty_draft_slots
        self.pads |= result.empty_draft_slots > 0
        if seconds <= 0:
            return
        if (tokens := int(plan.counts.sum())) > requests:
            self._prompt_seconds = self.FADE * self._prompt_seconds + seconds
            self._prompt_tokens = self.FADE * self._prompt_tokens + tokens + places
            return
        if not places:
            plain = self._plain_for(requests)
            plain.seconds.append(seconds)
            plain.step = step
        if plan.drafts.any() and (plain_seconds := self.plain_seconds(requests)):
            extras = self._extras[requests.bit_length()]
            extras.rounds.append(result.draft_seconds / plain_seconds / int(plan.drafts.max()))
            if places:
                # No step is slower than running each place apart; beyond that it was held up.
                extra = min(seconds / plain_seconds - 1, places / requests)
                extras.products = self.FADE * extras.products + places * extra
                extras.squares = self.FADE * extras.squares + places**2


class DraftPrefillCost:
    """Before its first draft for a request, a draft model must read the tokens that it missed."""

    FADE = 0.9
    FEW = 32  # tokens; the time for fewer is mostly that of the drafts

    def __init__(self) -> None:
        self._read: dict[int, int] = {}  # by request: its length when it was last asked for drafts
        self._under_way: Counter[int] = Counter()  # by request: tokens being read
        self._seconds = self._tokens = 0.0

    def seconds_a_token(self, scheduled: Sequence[RunningRequest]) -> NDArray[np.float64]:
        """[requests, 1]: the reading, spread over the output that could repay it."""
        shares = [
            [self._unread(running) / min(running.remaining_tokens, PAYBACK_TOKENS)]
            for running in scheduled
        ]
        return np.array(shares, np.float64) * (self._seconds / max(self._tokens, 1))

    def _unread(self, running: RunningRequest) -> int:
        unread = running.num_scheduled_tokens - self._read.get(running.state.request.id, 0)
        return unread if unread > self.FEW else 0

    def ask(self, running: RunningRequest) -> None:
        self._under_way[running.state.request.id] += self._unread(running)
        self._read[running.state.request.id] = running.num_scheduled_tokens

    def learn(self, request_ids: Sequence[int | None], seconds: float) -> None:
        if tokens := sum(self._under_way.pop(id_, 0) for id_ in request_ids if id_ is not None):
            self._seconds = self.FADE * self._seconds + seconds
            self._tokens = self.FADE * self._tokens + tokens

    def forget(self, request_id: int) -> None:
        self._read.pop(request_id, None)
        self._under_way.pop(request_id, None)


class DraftPolicy:
    """The planner asks only when the replica can draft, and cuts the answer to what fits."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._acceptance = AcceptanceRate()
        self._costs = StepCostModel()
        self._draft_prefill = DraftPrefillCost()
        self._steps = 0
        self._overspent = 0.0  # seconds; below zero, recent gains
        self._drafting: set[int] = set()  # the requests that have started and not stopped
        self._probed: int | None = None
        self._probe_steps = 0

    def choose(self, scheduled: Sequence[RunningRequest]) -> list[int]:
        """The drafts wanted for each of the requests that decode in the next step."""
        requests, request_ids = len(scheduled), [running.state.request.id for running in scheduled]
        plain_seconds = self._costs.plain_seconds(requests)
        if not plain_seconds or self._costs.plain_age(requests, self._steps) >= PLAIN_STEP_EVERY:
            return [0] * requests

        drafts = [0] * requests
        # While nothing is drafted little changes, and planning should cost next to nothing.
        if self._drafting or self._steps % PROBE_STEPS == 0:
            drafts, saving = self._best_drafts(scheduled, [True] * requests, plain_seconds)
            if any(drafts) and self._overspent > HORIZON * saving * plain_seconds:
                started = [request_id in self._drafting for request_id in request_ids]
                drafts, _ = self._best_drafts(scheduled, started, plain_seconds)
        self._probe(scheduled, request_ids, drafts)
        self._drafting.difference_update(request_ids)
        for running in compress(scheduled, drafts):
            self._drafting.add(running.state.request.id)
            self._draft_prefill.ask(running)
        return drafts

    def _best_drafts(
        self, scheduled: Sequence[RunningRequest], allowed: list[bool], plain_seconds: float
    ) -> tuple[list[int], float]:
        """The counts that should yield the most tokens a second, and the share of time saved."""
        requests, request_ids = len(scheduled), [running.state.request.id for running in scheduled]
        if (round_price := self._costs.round(requests)) is None:
            return [0] * requests, 0.0  # until a probe has measured it
        accepted, proposed = np.hsplit(self._acceptance.of(request_ids, self._steps), 2)
        depths = np.arange(1, self._most + 1)
        # [requests, depths]: the tokens that each draft should bring. [requests, 1]: its price.
        gains = proposed * accepted**depths * np.array(allowed)[:, None]
        prices = self._costs.place(requests, plain_seconds) * np.maximum(proposed, self._costs.pads)
        # [requests, depths]: a step's part of the reading.
        reading = (
            self._draft_prefill.seconds_a_token(scheduled)
            * (1 + gains.cumsum(axis=1))
            / plain_seconds
        )

        # Time is worth the tokens it would otherwise yield: at first those of a plain step, then
        # those of the best choice found at that rate.
        rate, taken = float(requests), np.zeros(gains.shape, np.bool_)
        for _ in range(2):
            surplus = np.maximum(gains - MARGIN * rate * prices, 0)
            nets = np.maximum(surplus.cumsum(axis=1) - MARGIN * rate * reading, 0)
            profits = nets.sum(axis=0) - MARGIN * rate * round_price * depths
            if profits.max() <= 0:
                break
            depth = int(profits.argmax()) + 1
            taken = (surplus > 0) & (depths <= depth) & (nets[:, depth - 1, None] > 0)
            cost = 1 + depth * round_price + (prices * taken).sum()
            cost += reading[taken[:, 0], depth - 1].sum()
            rate = (requests + gains[taken].sum()) / cost
        return taken.sum(axis=1).tolist(), 1 - requests / rate

    def _probe(
        self, scheduled: Sequence[RunningRequest], request_ids: Sequence[int], drafts: list[int]
    ) -> None:
        """When nothing would be drafted, give one request a few drafts for a few steps."""
        if not self._probe_steps and self._overspent <= 0 and not any(drafts):
            self._overspent = 0.0
            probed = scheduled[self._steps // PROBE_STEPS % len(scheduled)]
            if self._probed is None:  # the cheapest prompt from which to learn what reading costs
                probed = min(
                    scheduled,
                    key=lambda running: (
                        running.num_scheduled_tokens <= DraftPrefillCost.FEW,
                        running.num_scheduled_tokens,
                    ),
                )
            self._probed = probed.state.request.id
            self._probe_steps = PROBE_STEPS
        if self._probe_steps:
            self._probe_steps -= 1
            if self._probed in request_ids:
                index = request_ids.index(self._probed)
                drafts[index] = drafts[index] or min(PROBE_DRAFTS, self._most)

    def observe(self, request_ids: Sequence[int | None], plan: Plan, result: StepResult) -> None:
        """Learn from a step. An entry's id is None if its request has ended or been preempted."""
        self._steps += 1
        self._costs.learn(plan, result, self._steps)
        loss, accepted = result.draft_seconds, 0
        entries = np.flatnonzero(plan.drafts).tolist()
        self._draft_prefill.learn([request_ids[entry] for entry in entries], result.draft_seconds)
        for entry in entries:
            gained = max(int(result.counts[entry]) - 1, 0)
            accepted += gained
            if (request_id := request_ids[entry]) is not None:
                asked, proposed = int(plan.drafts[entry]), int(result.drafted[entry])
                self._acceptance.learn(request_id, self._steps, asked, proposed, gained)

        places = int(result.drafted.sum()) + result.empty_draft_slots
        requests = int((plan.counts == 1).sum())
        if places and (plain_seconds := self._costs.plain_seconds(requests)):
            stake = places * self._costs.place(requests, plain_seconds)
            loss += (stake - accepted / requests) * plain_seconds
        seconds = result.device_seconds
        self._overspent = max(self._overspent + loss - PROBE_SHARE * seconds, -HORIZON * seconds)

    def forget(self, request_id: int) -> None:
        """The request has ended."""
        self._acceptance.forget(request_id)
        self._draft_prefill.forget(request_id)
        self._drafting.discard(request_id)
