"""A draft policy that drafts only as deep as it measures to be faster.

A draft makes the step slower, and yields a token if it is accepted. Where the device has time to
spare it costs little, and on a busy one nearly as much as a token. Both sides are estimated from
the results of steps alone, by `AcceptanceRate`, `StepCostModel` and `DraftPrefillCost`.

None of them learns while nothing is drafted, so now and then one request is *probed*. The time
that probes and rejected drafts lose is limited by an exploration budget: a small share of every
step, plus the time that drafts save. While it is overspent there is no probe, and a request starts
to draft only if the expected savings would soon cover the excess.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from octavo_core.protocol.plan import Plan, StepResult
from scheduler_svc.core.request_state import RunningRequest
from scheduler_svc.core.speculation.acceptance_rate import AcceptanceRate
from scheduler_svc.core.speculation.draft_prefill_cost import FEW_TOKENS, DraftPrefillCost
from scheduler_svc.core.speculation.step_cost import StepCostModel, draft_slots

EXPLORATION_SHARE = 0.01  # of the device's time
PROBE_STEPS = 4
PROBE_DRAFTS = 2
HORIZON = 16  # steps: how long savings are remembered
# Steps: how far ahead they are counted on. Fewer would not cover a draft model's prefill, and a
# request that had paid for one and then paused could not start again.
LOOKAHEAD = 64
MARGIN = 1.05  # by which drafts must seem to beat their cost, for the estimates are rough
PLAIN_STEP_EVERY = 48  # steps, so that there is a recent one to compare with


class AdaptiveDraftPolicy:
    def __init__(self, max_drafts: int, draft_head: bool = False) -> None:
        """A head follows every step, so its prefill is no cost of drafting but part of a step's."""
        self._draft_head = draft_head
        self._max_drafts = max_drafts
        self._acceptance = AcceptanceRate()
        self._costs = StepCostModel()
        self._draft_prefill = DraftPrefillCost()
        self._steps = 0
        self._overspent = 0.0  # seconds beyond the exploration budget; below zero, recent savings
        self._drafting: set[int] = set()  # the requests that have started and not stopped
        self._probed: int | None = None
        self._probe_steps = 0

    def choose(self, decoders: Sequence[RunningRequest]) -> list[int]:
        requests, request_ids = len(decoders), [running.state.request.id for running in decoders]
        plain_seconds = self._costs.plain_seconds(requests)
        if not plain_seconds or self._costs.plain_age(requests, self._steps) >= PLAIN_STEP_EVERY:
            return [0] * requests

        drafts = [0] * requests
        # While nothing is drafted little changes, and planning should cost next to nothing.
        if self._drafting or self._steps % PROBE_STEPS == 0:
            drafts, saving = self._best_drafts(decoders, [True] * requests, plain_seconds)
            if any(drafts) and self._overspent > LOOKAHEAD * saving * plain_seconds:
                started = [request_id in self._drafting for request_id in request_ids]
                drafts, _ = self._best_drafts(decoders, started, plain_seconds)
        self._probe(decoders, request_ids, drafts)
        self._drafting.difference_update(request_ids)
        for running in compress(decoders, drafts):
            self._drafting.add(running.state.request.id)
            if not self._draft_head:
                self._draft_prefill.ask(running)
        return drafts

    def observe(self, request_ids: Sequence[int | None], plan: Plan, result: StepResult) -> None:
        self._steps += 1
        self._costs.learn(plan, result, self._steps)
        entries = np.flatnonzero(plan.drafts).tolist()
        self._draft_prefill.learn([request_ids[entry] for entry in entries], result.draft_seconds)
        all_accepted = 0
        for entry in entries:
            accepted = max(int(result.counts[entry]) - 1, 0)
            all_accepted += accepted
            if (request_id := request_ids[entry]) is not None:
                asked, proposed = int(plan.drafts[entry]), int(result.drafted[entry])
                self._acceptance.learn(request_id, self._steps, asked, proposed, accepted)
        self._charge(plan, result, all_accepted)

    def forget(self, request_id: int) -> None:
        self._acceptance.forget(request_id)
        self._draft_prefill.forget(request_id)
        self._drafting.discard(request_id)

    def _best_drafts(
        self, decoders: Sequence[RunningRequest], allowed: list[bool], plain_seconds: float
    ) -> tuple[list[int], float]:
        """The counts that should yield the most tokens a second, and the share of time saved."""
        requests, request_ids = len(decoders), [running.state.request.id for running in decoders]
        if (round_cost := self._costs.round_cost(requests)) is None:
            return [0] * requests, 0.0  # until a probe has measured it
        accepted, proposed = np.hsplit(self._acceptance.of(request_ids, self._steps), 2)
        depths = np.arange(1, self._max_drafts + 1)
        # [requests, depths]: the tokens that each draft should yield.
        tokens = proposed * accepted**depths * np.array(allowed)[:, None]
        # [requests, 1]: the cost of each draft's slot.
        computed = np.maximum(proposed, self._costs.pads)
        slot_costs = self._costs.slot_cost(requests, plain_seconds) * computed
        # [requests, depths]: one step's part of the draft model's prefill.
        prefill_seconds = self._draft_prefill.seconds_a_token(decoders)
        prefill_costs = prefill_seconds * (1 + tokens.cumsum(axis=1)) / plain_seconds

        # Time is converted to the tokens it would otherwise yield: at first at the rate of a
        # plain step, then at that of the best choice found so far.
        rate, taken = float(requests), np.zeros(tokens.shape, np.bool_)
        for _ in range(2):
            by_draft = np.maximum(tokens - MARGIN * rate * slot_costs, 0)
            by_request = np.maximum(by_draft.cumsum(axis=1) - MARGIN * rate * prefill_costs, 0)
            by_depth = by_request.sum(axis=0) - MARGIN * rate * round_cost * depths
            if by_depth.max() <= 0:
                break
            depth = int(by_depth.argmax()) + 1
            taken = (by_draft > 0) & (depths <= depth) & (by_request[:, depth - 1, None] > 0)
            cost = 1 + depth * round_cost + (slot_costs * taken).sum()
            cost += prefill_costs[taken[:, 0], depth - 1].sum()
            rate = (requests + tokens[taken].sum()) / cost
        return taken.sum(axis=1).tolist(), 1 - requests / rate

    def _probe(
        self, decoders: Sequence[RunningRequest], request_ids: Sequence[int], drafts: list[int]
    ) -> None:
        """When nothing would be drafted, give one request a few drafts for a few steps."""
        if not self._probe_steps and self._overspent <= 0 and not any(drafts):
            self._overspent = 0.0
            self._probed = self._next_to_probe(decoders).state.request.id
            self._probe_steps = PROBE_STEPS
        if self._probe_steps:
            self._probe_steps -= 1
            if self._probed in request_ids:
                index = request_ids.index(self._probed)
                drafts[index] = drafts[index] or min(PROBE_DRAFTS, self._max_drafts)

    def _next_to_probe(self, decoders: Sequence[RunningRequest]) -> RunningRequest:
        if self._probed is not None:
            return decoders[self._steps // PROBE_STEPS % len(decoders)]
        # The first is the shortest that is long enough to show what a draft prefill costs.
        measurable = [each for each in decoders if each.num_scheduled_tokens > FEW_TOKENS]
        return min(measurable or decoders, key=lambda each: each.num_scheduled_tokens)

    def _charge(self, plan: Plan, result: StepResult, accepted: int) -> None:
        """Count the time that a step's drafts lost, or saved, against the exploration budget."""
        lost, slots = result.draft_seconds, draft_slots(result)
        requests = int((plan.counts == 1).sum())
        if slots and (plain_seconds := self._costs.plain_seconds(requests)):
            cost = slots * self._costs.slot_cost(requests, plain_seconds)
            lost += (cost - accepted / requests) * plain_seconds
        seconds = result.device_seconds
        overspent = self._overspent + lost - EXPLORATION_SHARE * seconds
        self._overspent = max(overspent, -HORIZON * seconds)
