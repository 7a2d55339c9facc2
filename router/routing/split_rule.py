"""Whether a long prompt is better computed on a prefill replica. Plain arithmetic, with no I/O.

A decoder that computes a prompt holds up each of its streams for that long. A split spares them,
and may delay the prompt's own first token: it waits for the slower of the prefill replica and the
link, each with its backlog. So a prompt is split if

    the delay to its first token  <=  its time on the decoder * (the decoder's streams + 1)

The one stands for streams that arrive meanwhile. `--split-patience` caps the number in brackets.
"""

from enum import StrEnum

from router.routing.kv_costs import PULL_SECONDS, STALE_SECONDS
from router.routing.policy import Route
from router.routing.pool import Replica

NEGLIGIBLE_SECONDS = 0.1  # a first token may always come this much later


class Outcome(StrEnum):
    """What became of a long prompt, or why it was not split."""

    SPLIT = "split"
    WHOLE = "whole"  # it wants one token, so a prefill replica runs all of it
    NO_REPLICA = "no_replica"  # no prefill replica can take it, or send its KV to the decoder
    BUSY = "busy"  # the prefill replica would compute it too late
    SLOW_LINK = "slow_link"  # its KV would arrive too late


def weigh(decode: Route, prefill: Route, patience: float, transfers: bool, now: float) -> Outcome:
    """Compare a prompt's two routes. Unless it `transfers`, it would end on the prefill replica."""
    decoder, prefiller = decode.replica, prefill.replica
    decoder_rate, prefiller_rate = _compute_rates(decoder, prefiller, now)
    held_up = decode.prefill_tokens / decoder_rate
    delay = max(NEGLIGIBLE_SECONDS, held_up * min(decoder.requests + 1, patience))
    latest = _seconds_to_compute(decode, decoder_rate) + delay
    if _seconds_to_compute(prefill, prefiller_rate) > latest:
        return Outcome.BUSY
    if not transfers:
        return Outcome.WHOLE
    # Earlier prompts share the link out of the one or into the other, and are half sent on average.
    sent = tokens_lacking(decode)
    ahead = max(prefiller.own_outgoing, decoder.own_incoming + decoder.others_loading * sent)
    arrives = PULL_SECONDS + (ahead / 2 + sent) / decoder.rates.peer
    return Outcome.SPLIT if arrives <= latest else Outcome.SLOW_LINK


def tokens_lacking(route: Route) -> int:
    """What the route's replica has in no tier of its own."""
    return route.prefill_tokens + route.pulled_tokens


def measured_compute(replica: Replica) -> float:
    """Tokens a second, or 0 until it has computed a prompt."""
    reported = replica.load.kv_rates
    return replica.rates.compute if reported and reported.compute else 0.0


def _compute_rates(decoder: Replica, prefiller: Replica, now: float) -> tuple[float, float]:
    """Each is taken to be as quick as the other, unless the prefill replica has lately been slower.

    A decoder measures its rate on short prompts, which makes it seem slow. And a prefill replica
    that once seemed slow would otherwise never get the prompt that shows otherwise.
    """
    own = measured_compute(prefiller)
    quickest = max(own, measured_compute(decoder)) or decoder.rates.compute
    is_recent = prefiller.backlog or now - prefiller.prompted_at < STALE_SECONDS
    return quickest, own if own and is_recent else quickest


def _seconds_to_compute(route: Route, rate: float) -> float:
    replica = route.replica
    computed = max(0, replica.backlog - replica.own_incoming) + route.prefill_tokens
    return computed / rate + route.pulled_tokens / replica.rates.peer
