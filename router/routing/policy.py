"""Chooses a request's replica. Plain arithmetic over a pool's arrays, with no I/O.

The `prefix` policy prices each replica in tokens of prefill and takes the cheapest:

    the part of the prompt that it has not cached, weighted
  + the prefill that is already waiting there, and a charge for each request there
  + the KV that it lacks for all that prefill
  + a charge if the request's LoRA adapter is in none of its slots

The weight decides between affinity and balance. A miss costs more than its own wait, since it
delays the replica's other requests and evicts their prefixes, so the weight is usually high. But
a prefix that many open calls share is worth copying: one miss is repaid by all of them.
"""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kv_registry.prefix_keys import PrefixKey
from kv_registry.store import MAX_HOLDERS
from octavo_core.protocol.kv_transfer import KVSource
from router.routing.pool import Pool, Replica

Mask = NDArray[np.bool_]

MISS_WEIGHT = 8
REQUEST_TOKENS = 64  # the charge for each request that a replica has
QUEUED_TOKENS = 2048  # and for each that would have to finish before this one got a row
# For a request with an adapter, by the `AdapterSlot` that it would find.
SLOT_TOKENS = np.array([0, 4 * REQUEST_TOKENS, QUEUED_TOKENS])
HOT_SHARERS = 4  # fewer open calls than this never make a prefix worth copying
HASHED_TOKENS = 256  # the lead of a prompt that hashing goes by
LOAD_BOUND = 1.15  # hashing passes over a replica with this many times the mean of requests


@dataclass(frozen=True, slots=True, kw_only=True)
class RouteInput:
    """What the choice depends on, for the choices of one prompt."""

    prefill_tokens: int
    context_tokens: int  # with the longest output
    prefix_keys: Sequence[PrefixKey]  # deepest first; none if the request reads no cache
    features: frozenset[str] = frozenset()  # that the replica must have
    adapter: str = ""  # its digest
    # Only a prefill replica will do. Otherwise one is taken only if no other is eligible.
    for_prefill: bool = False


class Route(NamedTuple):
    replica: Replica
    reason: str
    prefill_tokens: int  # that the replica is expected to compute
    source: KVSource | None = None
    pulled_tokens: int = 0  # that the source is expected to send


def choose(
    policy: str,
    pool: Pool,
    route_input: RouteInput,
    holders: Mapping[str, int] | None,
    excluded: Collection[str] = (),
) -> Route | None:
    """`holders` is Redis's answer, if there is one. Returns None if no replica is eligible."""
    eligible = (pool.max_lens >= route_input.context_tokens) & pool.supporting(route_input.features)
    for replica_id in excluded:
        if replica_id in pool.slots:
            eligible[pool.slots[replica_id]] = False
    if route_input.adapter:
        eligible &= pool.holding(route_input.adapter)
    if route_input.for_prefill:
        eligible &= ~pool.decodes
    elif pool.prefill_replicas and (decoders := eligible & pool.decodes).any():
        eligible = decoders
    count = np.count_nonzero(eligible)
    if count == 0:
        return None
    if count == 1:
        slot, reason = int(eligible.argmax()), "only"
    elif policy == "round-robin":
        pool.turn += 1
        slot, reason = int(np.flatnonzero(eligible)[pool.turn % count]), policy
    elif policy == "prefix" and holders is not None:
        return _cheapest(pool, route_input, holders, eligible)
    else:
        near = _near_their_slot(pool, route_input, eligible) if route_input.adapter else eligible
        if policy == "least-loaded" or not route_input.prefix_keys:
            idlest = near & (pool.requests == pool.requests[near].min())
            slot, reason = int(_scores(pool, random.getrandbits(64), idlest).argmax()), "load"
        else:
            slot, reason = _hash_with_bounded_load(pool, route_input, near)
        if np.count_nonzero(near) < count:
            reason = "adapter"
    return Route(pool.replicas[slot], reason, route_input.prefill_tokens)


def _slot_charges(pool: Pool, adapter: str) -> NDArray[np.int_]:
    return SLOT_TOKENS[[replica.slot_for(adapter) for replica in pool.replicas]]


def _near_their_slot(pool: Pool, route_input: RouteInput, eligible: Mask) -> Mask:
    """The replicas that are as ready for the adapter as the best by slot and load together."""
    charges = _slot_charges(pool, route_input.adapter)
    best = np.where(eligible, charges + REQUEST_TOKENS * pool.requests, np.inf).argmin()
    near: Mask = eligible & (charges <= charges[best])
    return near


def _cheapest(
    pool: Pool, route_input: RouteInput, holders: Mapping[str, int], eligible: Mask
) -> Route:
    depths = _cached_depths(pool, route_input, holders, eligible)
    deepest = depths.max()
    copies = int(np.count_nonzero(depths == deepest))
    weight: float = MISS_WEIGHT
    lead = _lead(pool, route_input)
    if deepest and (sharers := _sharers_if_hot(pool, route_input, deepest, copies)):
        weight = 1 / sharers
        lead = random.getrandbits(64)  # or the same replicas would win every tie
        if copies >= MAX_HOLDERS:  # only a sample is known, so take it to be everywhere
            depths[:] = deepest
    misses = route_input.prefill_tokens - depths * pool.model.block_size
    cost = (
        weight * misses
        + pool.backlog
        + REQUEST_TOKENS * pool.requests
        + QUEUED_TOKENS * np.maximum(0, pool.requests + 1 - pool.max_seqs)
        + np.maximum(0, pool.backlog + misses - pool.free_tokens)
    )
    charges = _slot_charges(pool, route_input.adapter) if route_input.adapter else None
    if charges is not None:
        cost += charges
    tied = eligible & (cost < cost[eligible].min() + REQUEST_TOKENS)
    slot = int(_scores(pool, lead, tied).argmax())
    if deepest and depths[slot] == deepest:
        reason = "prefix"
    elif charges is not None and charges[slot] < charges[eligible].max():
        reason = "adapter"
    else:
        reason = "hash" if not deepest and np.count_nonzero(tied) > 1 else "load"
    return Route(pool.replicas[slot], reason, int(misses[slot]))


def _cached_depths(
    pool: Pool, route_input: RouteInput, holders: Mapping[str, int], eligible: Mask
) -> NDArray[np.float64]:
    """The blocks of the prompt that each replica has cached, or is about to."""
    depths = np.zeros(len(pool.replicas))
    for known in (holders, pool.prefixes.holders(route_input.prefix_keys)):
        for replica_id, depth in known.items():
            slot = pool.slots.get(replica_id)
            if slot is not None and eligible[slot] and depth > depths[slot]:
                depths[slot] = depth
    return depths


def _sharers_if_hot(pool: Pool, route_input: RouteInput, depth: float, copies: int) -> int:
    """The open calls that share a prefix, if they are its holders' fair share or more; else 0."""
    sharers = pool.prefixes.sharers(
        next(key.hash for key in route_input.prefix_keys if key.depth == depth)
    )
    fair_share = pool.prefixes.calls * copies / len(pool.replicas)
    return sharers if sharers >= max(HOT_SHARERS, fair_share) else 0


def _hash_with_bounded_load(pool: Pool, route_input: RouteInput, eligible: Mask) -> tuple[int, str]:
    """The prompt's first choice among the replicas that are not far above the mean."""
    requests = pool.requests[eligible]
    bound = math.ceil(LOAD_BOUND * (requests.sum() + 1) / len(requests))
    scores = _scores(pool, _lead(pool, route_input), eligible)
    slot = int((scores * (pool.requests < bound)).argmax())
    return slot, "hash" if slot == scores.argmax() else "load"


def _lead(pool: Pool, route_input: RouteInput) -> int:
    """A number that stands for the prompt's leading blocks."""
    for depth, block_hash in route_input.prefix_keys:
        if depth * pool.model.block_size <= HASHED_TOKENS:
            return int.from_bytes(block_hash[:8])
    return random.getrandbits(64)


def _scores(pool: Pool, lead: int, among: Mask) -> NDArray[np.uint64]:
    """Rendezvous hashing: every router ranks the replicas alike for one lead, and a replica that
    comes or goes moves only the leads that rank it first. The mixing is SplitMix64's."""
    mixed = (pool.keys ^ np.uint64(lead)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.where(among, mixed | np.uint64(1), np.uint64(0))
