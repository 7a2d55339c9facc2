"""Chooses a request's attention rank: of those with room, the one where it would start soonest.

That is the rank with the fewest tokens to compute up to the request's first: what it lacks of the
prompt, and the work that it already has. So a conversation returns to its prefix. But every step
lasts as long as the busiest rank's, so a crowded rank comes last, and a popular prefix spreads.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scheduler_svc.core.attention_ranks import Placement
from scheduler_svc.core.request_state import RequestState, RunningRequest
from scheduler_svc.core.running_batch import RunningBatch

# A rank is crowded when it has more requests than so many times the fewest, and so many besides.
CROWDED_RATIO = 1.25
CROWDED_MARGIN = 4
# A token that is computed again also takes time from the experts of every rank, and a second slot.
CACHED_WEIGHT = 2


class Promise(NamedTuple):
    """Room that is kept for a request which the plan being made is about to admit."""

    attention_rank: int
    columns: int  # the blocks that it needs in each cache group
    tokens: int  # that are not cached


def place(
    batch: RunningBatch,
    state: RequestState,
    chunks: Mapping[RunningRequest, int],
    promises: Sequence[Promise] = (),
    *,
    needs_row: bool = True,
    loadable: Mapping[int, int] | None = None,
) -> Placement | None:
    """None if no rank has room. `chunks` are those of the plan being made.

    `loadable` has the depth to which a load would take the hit, on the ranks where one would.
    """
    ranks, fitting = batch.attention_ranks, []
    requests = [each.num_running for each in ranks]
    spare_columns = requests.copy()
    for promise in promises:
        requests[promise.attention_rank] += 1
        spare_columns[promise.attention_rank] += promise.columns
    for index, each in enumerate(ranks):
        if requests[index] < len(each.rows) or not needs_row:
            hit = each.kv_cache.lookup(state)
            if each.kv_cache.can_admit(state, hit, spare_columns[index]):
                fitting.append(Placement(index, hit))
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    for placement in fitting:
        if state in ranks[placement.attention_rank].kv_cache.staging:
            return placement
    return _soonest(batch, fitting, requests, chunks, promises, loadable or {})


def _soonest(
    batch: RunningBatch,
    fitting: Sequence[Placement],
    requests: list[int],
    chunks: Mapping[RunningRequest, int],
    promises: Sequence[Promise],
    loadable: Mapping[int, int],
) -> Placement:
    """`requests` counts those that each rank runs or has been promised."""
    ranks = batch.attention_ranks
    requests = [n + len(each.kv_cache.staging) for n, each in zip(requests, ranks, strict=True)]
    tokens = requests.copy()
    for running, planned in chunks.items():
        tokens[running.attention_rank] += planned
    for running in batch.prefilling:
        tokens[running.attention_rank] += running.prefill_left
    for promise in promises:
        tokens[promise.attention_rank] += promise.tokens
    fewest = min(requests[placement.attention_rank] for placement in fitting)
    crowded = CROWDED_RATIO * fewest + CROWDED_MARGIN

    def cost(placement: Placement) -> tuple[bool, int, int]:
        index = placement.attention_rank
        cached = max(placement.hit.depth, loadable.get(index, 0)) * batch.block_size
        kv_cache = ranks[index].kv_cache
        # Of equals, the one with most blank blocks, so that no rank evicts while another has some.
        filled = kv_cache.used_blocks + kv_cache.cached_blocks
        return requests[index] > crowded, tokens[index] - CACHED_WEIGHT * cached, filled

    return min(fitting, key=cost)
