"""Chooses a request's replica. Plain arithmetic over a pool's arrays, with no I/O.

The `prefix` policy prices each replica in tokens of prefill and takes the cheapest:

    the part of the prompt that it has not cached, weighted; what it can restore from a lower tier
    or pull from a peer counts for the share of computing's time that this takes
  + the prefill that is already waiting there, and a charge for each request there
  + the KV that it lacks for all that prefill
  + a charge if the request's LoRA adapter is in none of its slots

The weight decides between affinity and balance. A miss costs more than its own wait, since it
delays the replica's other requests and evicts their prefixes, so the weight is usually high. But
a prefix that many open calls share is worth copying: one miss is repaid by all of them.

Whatever has chosen the replica, its route then names the peer that is best to pull from, if any.
"""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kv_registry.lookup import Holders
from kv_registry.prefix_keys import PrefixKey
from kv_registry.store import MAX_HOLDERS
from octavo_core.protocol.kv_transfer import Handover, KVSource
from router.routing.kv_costs import source_of
from router.routing.pool import Pool, Replica
from router.routing.supply import Supply

Mask = NDArray[np.bool_]
Figures = NDArray[np.float64]  # one for each replica of a pool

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
    # The digest of an image in its lead, which hashing goes by instead: that is known before the
    # prompt's tokens are, and is the same whatever question follows.
    image: bytes = b""
    # Only a prefill replica will do. Otherwise one is taken only if no other is eligible.
    for_prefill: bool = False
    origin: Replica | None = None  # on which it last ran, if that still has its KV
    distrusted: Collection[str] = ()  # replicas that it must not pull from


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
    holders: Holders | None,
    excluded: Collection[str] = (),
) -> Route | None:
    """`holders` is Redis's answer, if there is one. Returns None if no replica is eligible."""
    eligible = _eligible(pool, route_input, excluded)
    if (origin := route_input.origin) and origin.addresses:
        worker = pool.worker_of(origin)
        slot = pool.slots.get(worker.id) if worker and worker is not origin else None
        if slot is not None and eligible[slot]:
            last_block = min(route_input.prefill_tokens, pool.model.block_size)
            return Route(pool.replicas[slot], "reattached", last_block)
        if (alike := eligible & pool.layouts.get(origin.layout, False)).any():
            eligible = alike
    if (count := int(np.count_nonzero(eligible))) == 0:
        return None
    if count > 1 and policy == "prefix" and holders is not None:
        supply = Supply(pool, holders, route_input.distrusted)
        return _cheapest(pool, route_input, supply, eligible)
    slot, reason = _without_index(policy, pool, route_input, eligible, count)
    return route_to(pool.replicas[slot], reason, pool, route_input, holders)


def route_to(
    replica: Replica, reason: str, pool: Pool, route_input: RouteInput, holders: Holders | None
) -> Route:
    """The route to a replica that was chosen without regard to who holds the prompt."""
    route = Route(replica, reason, route_input.prefill_tokens)
    if not pool.has_peers:
        return route
    if holders is None:
        holders = pool.recent.holders(route_input.prefix_keys)
    return _supplied(route, pool, route_input, Supply(pool, holders, route_input.distrusted))


def _supplied(route: Route, pool: Pool, route_input: RouteInput, supply: Supply) -> Route:
    """The route, less what its replica has, and with the peer that is best to pull from, if any.

    What an open call is bringing there counts as had, so that a burst pulls once to each replica.
    """
    replica, tokens = route.replica, route_input.prefill_tokens
    on_its_way = pool.prefixes.depth_on(replica.id, route_input.prefix_keys)
    held = max(supply.held(replica), on_its_way * pool.model.block_size)
    if (offer := supply.best_offer(replica, held)) is None:
        return route._replace(prefill_tokens=min(route.prefill_tokens, tokens - held))
    return route._replace(
        prefill_tokens=min(route.prefill_tokens, tokens - offer.tokens),
        source=source_of(offer.source, Handover.PREFIX),
        pulled_tokens=max(0, offer.tokens - max(held, supply.widely_held())),
    )


def _eligible(pool: Pool, route_input: RouteInput, excluded: Collection[str]) -> Mask:
    eligible: Mask = (pool.max_lens >= route_input.context_tokens) & pool.supporting(
        route_input.features
    )
    for replica_id in excluded:
        if replica_id in pool.slots:
            eligible[pool.slots[replica_id]] = False
    if route_input.adapter:
        eligible &= pool.holding(route_input.adapter)
    if route_input.for_prefill:
        eligible &= ~pool.decodes
    elif pool.prefill_replicas and (decoders := eligible & pool.decodes).any():
        eligible = decoders
    return eligible


def _without_index(
    policy: str, pool: Pool, route_input: RouteInput, eligible: Mask, count: int
) -> tuple[int, str]:
    if count == 1:
        slot, reason = int(eligible.argmax()), "only"
    elif policy == "round-robin":
        pool.turn += 1
        slot, reason = int(np.flatnonzero(eligible)[pool.turn % count]), policy
    else:
        near = _near_their_slot(pool, route_input, eligible) if route_input.adapter else eligible
        if policy == "least-loaded" or not (route_input.prefix_keys or route_input.image):
            idlest = near & (pool.requests == pool.requests[near].min())
            slot, reason = int(_scores(pool, random.getrandbits(64), idlest).argmax()), "load"
        else:
            slot, reason = _hash_with_bounded_load(pool, route_input, near)
        if np.count_nonzero(near) < count:
            reason = "adapter"
    return slot, reason


def _slot_charges(pool: Pool, adapter: str) -> NDArray[np.int_]:
    return SLOT_TOKENS[[replica.slot_for(adapter) for replica in pool.replicas]]


def _near_their_slot(pool: Pool, route_input: RouteInput, eligible: Mask) -> Mask:
    """The replicas that are as ready for the adapter as the best by slot and load together."""
    charges = _slot_charges(pool, route_input.adapter)
    best = np.where(eligible, charges + REQUEST_TOKENS * pool.requests, np.inf).argmin()
    near: Mask = eligible & (charges <= charges[best])
    return near


def _cheapest(pool: Pool, route_input: RouteInput, supply: Supply, eligible: Mask) -> Route:
    tokens, block_size = route_input.prefill_tokens, pool.model.block_size
    on_device = _cached_depths(pool, route_input, supply.holders.device, eligible)
    depths, restoring = _with_lower_tiers(pool, supply, on_device, eligible)
    deepest = depths.max()
    copies = int(np.count_nonzero(depths == deepest))
    weight: float = MISS_WEIGHT
    lead = _lead(pool, route_input)
    if deepest and (sharers := _sharers_if_hot(pool, route_input, deepest, copies)):
        weight = 1 / sharers
        lead = random.getrandbits(64)  # or the same replicas would win every tie
        if copies >= MAX_HOLDERS:  # only a sample is known, so take it to be everywhere
            depths[:] = deepest
    held = depths * block_size
    work = needs_room = tokens - held
    if restoring is not None:
        work, needs_room = work + restoring, tokens - on_device * block_size
    if pool.has_peers and (savings := supply.pull_savings(held)) is not None:
        work = work - savings
    cost = weight * work + _load(pool, needs_room)
    charges = _slot_charges(pool, route_input.adapter) if route_input.adapter else None
    if charges is not None:
        cost += charges
    tied = eligible & (cost < cost[eligible].min() + REQUEST_TOKENS)
    slot = int(_scores(pool, lead, tied).argmax())
    route = Route(pool.replicas[slot], "load", tokens - int(held[slot]))
    if pool.has_peers:
        route = _supplied(route, pool, route_input, supply)
    is_best_placed = depths[slot] == deepest or work[slot] == work[eligible].min()
    if is_best_placed and held[slot] > route.pulled_tokens:
        reason = "restore" if restoring is not None and restoring[slot] else "prefix"
    elif charges is not None and charges[slot] < charges[eligible].max():
        reason = "adapter"
    elif route.pulled_tokens:
        reason = "pull"
    else:
        reason = "hash" if not deepest and np.count_nonzero(tied) > 1 else "load"
    return route._replace(reason=reason)


def _load(pool: Pool, needs_room: Figures) -> Figures:
    """What each replica's other work adds to the price of a prompt that needs so much new KV."""
    load: Figures = (
        pool.backlog
        + REQUEST_TOKENS * pool.requests
        + QUEUED_TOKENS * np.maximum(0, pool.requests + 1 - pool.max_seqs)
        + np.maximum(0, pool.backlog + needs_room - pool.free_tokens)
    )
    return load


def _with_lower_tiers(
    pool: Pool, supply: Supply, on_device: Figures, eligible: Mask
) -> tuple[Figures, Figures | None]:
    """Each replica's depth over all its tiers, and the time to restore that, in tokens."""
    _, host, disk = supply.holders
    if not (host or disk):
        return on_device, None
    depths, restoring = on_device.copy(), np.zeros(len(on_device))
    block_size = pool.model.block_size
    for replica_id in host.keys() | disk.keys():
        if (slot := pool.slots.get(replica_id)) is not None and eligible[slot]:
            replica = pool.replicas[slot]
            tokens, seconds = supply.restorable(replica, int(on_device[slot]) * block_size)
            depths[slot], restoring[slot] = tokens // block_size, seconds * replica.rates.compute
    return depths, restoring


def _cached_depths(
    pool: Pool, route_input: RouteInput, holders: Mapping[str, int], eligible: Mask
) -> Figures:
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
    if route_input.image:
        return int.from_bytes(route_input.image[:8])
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
