"""Prefill and decode apart: what one call does with its long prompt.

A call is routed to a decoder as if there were no other kind of replica. If much of its prompt is
left to compute there, `split_rule` weighs that against the best prefill replica. A split is then
two submissions at once: a `PrefillLeg`, and the call itself with the leg's replica as its source.
If only the link is too slow, the whole call goes to whichever of the two has fewer requests.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.protocol.kv_transfer import Handover
from octavo_core.protocol.request import Request
from octavo_core.settings.router import RouterSettings
from router.routing.attempts import History
from router.routing.ejection import Ejector
from router.routing.fleet import Fleet
from router.routing.kv_costs import can_pull, source_of
from router.routing.policy import Route
from router.routing.pool import Replica
from router.routing.prefill_leg import PrefillLeg, leg_request
from router.routing.requeue import Requeuer
from router.routing.route_finder import RouteFinder
from router.routing.split_rule import Outcome, tokens_lacking, weigh


class Splitter:
    """What all calls share. A call keeps its own leg."""

    def __init__(
        self,
        fleet: Fleet,
        settings: RouterSettings,
        request_ids: Iterator[int],
        requeuer: Requeuer,
        ejector: Ejector,
    ) -> None:
        self._fleet = fleet
        self._settings = settings
        self._request_ids = request_ids
        self._start_leg = partial(PrefillLeg, fleet, requeuer, ejector)

    def reroute(
        self,
        route: Route,
        finder: RouteFinder,
        request: Request,
        choices: Sequence[OutputProcessor],
        history: History,
    ) -> tuple[Route, PrefillLeg | None]:
        """Where the choices go in the end, and the leg that has been started for them, if any."""
        pool = finder.pool
        if not (pool and pool.prefill_replicas and self._may_leave(route, history)):
            return route, None
        may_go_whole = route.reason != "requeue"  # or room has been claimed on the decoder
        if request.sampling.max_tokens == 1:
            prefill = finder.route_prefill(request) if may_go_whole else None
            if prefill and self._weigh(route, prefill, transfers=False) is Outcome.WHOLE:
                return _prompted(prefill), None
            return route, None
        # Choices have only their prompt in common.
        output = choices[0].output if len(choices) == 1 else ()
        left_out = sum(len(choice.output) for choice in choices) - len(output)
        decode = route._replace(prefill_tokens=route.prefill_tokens - left_out)
        reads_cache = request.sampling.prompt_logprobs is None
        if not reads_cache or decode.prefill_tokens < self._settings.split_min_tokens:
            return route, None
        request = leg_request(request, next(self._request_ids), output)
        unfit = [each.id for each in pool.prefill_replicas if not can_follow(route.replica, each)]
        prefill = finder.route_prefill(request, unfit)
        outcome = self._weigh(decode, prefill, transfers=True)
        if prefill and outcome is Outcome.SPLIT:
            leg = self._start_leg(_prompted(prefill), request, history)
            return following(route, leg), leg
        is_stranded = outcome is Outcome.SLOW_LINK and may_go_whole
        if prefill and is_stranded and _takes_stream(prefill.replica, route.replica, finder):
            tokens = prefill.prefill_tokens + left_out
            return _prompted(prefill._replace(prefill_tokens=tokens)), None
        return route, None

    def _may_leave(self, route: Route, history: History) -> bool:
        """Whether the prompt may go elsewhere. After a failure, a call takes the plain way."""
        return (
            route.replica.decodes
            and route.prefill_tokens >= self._settings.split_min_tokens
            and history.may_split
            and not history.faults
        )

    def _weigh(self, decode: Route, prefill: Route | None, *, transfers: bool) -> Outcome:
        outcome, patience = Outcome.NO_REPLICA, self._settings.split_patience
        if prefill:
            outcome = weigh(decode, prefill, patience, transfers, time.monotonic())
        self._fleet.count_long_prompt(decode.replica.spec.model.name, outcome)
        return outcome


def _prompted(prefill: Route) -> Route:
    prefill.replica.prompted_at = time.monotonic()
    return prefill


def _takes_stream(prefiller: Replica, decoder: Replica, finder: RouteFinder) -> bool:
    """Whether a call that cannot be split holds up fewer streams on the prefill replica.

    Otherwise a slow link would leave the prefill replicas idle, and all the work to the others.
    """
    return (
        prefiller.requests < min(decoder.requests, prefiller.spec.max_num_seqs)
        and finder.suits(prefiller)
        and not finder.would_wait_for_a_slot(prefiller)
    )


def can_follow(decoder: Replica, prefiller: Replica) -> bool:
    return decoder.decodes and can_pull(decoder.spec, prefiller.spec)


def following(route: Route, leg: PrefillLeg) -> Route:
    """All that the decoder lacks now comes from the leg. It counts as its backlog meanwhile."""
    source = source_of(leg.replica, Handover.SPLIT)
    return route._replace(prefill_tokens=tokens_lacking(route), pulled_tokens=0, source=source)
