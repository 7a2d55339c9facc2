"""Chooses how deep a request should start, over the device, the lower tiers and a peer together.

A start needs the `hit_columns` of every group, each from anywhere. Each slower tier may allow a
deeper one. The choice is the start that saves most time, and it loads only what the device lacks.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from octavo_core.protocol.kv_transfer import STATE, Tier
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Request
from scheduler_svc.core.kv_cache.groups import KVGroup, is_gapped
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.staging import Place
from scheduler_svc.core.kv_loads.prefetch import Offer, Peer, Prefetch
from scheduler_svc.core.kv_loads.rates import Rates, Tokens

# The embeddings that a request's tokens between two positions would have to have encoded.
Unencoded = Callable[[Request, int, int], int]


class LoadChoice(NamedTuple):
    depth: int
    spared: int  # the tokens that need not be computed
    work: int  # those, and as many as would take the time of the encoding that it spares
    places: list[Place]  # all the entries that it needs, by rising column
    missing: dict[Place, Tier]  # those of them to load
    peer: Peer  # that has some of them, if any

    @property
    def source(self) -> Tier:
        return max(self.missing.values())


class Chooser:
    def __init__(
        self,
        spec: ReplicaSpec,
        caches: Sequence[KVCacheManager],
        rates: Rates,
        round_trip: Callable[[], float],
        unencoded: Unencoded,
    ) -> None:
        self._unencoded = unencoded
        self._caches = caches
        self._rates = rates
        self._round_trip = round_trip
        self._block_size = spec.model.block_size
        self._block_tokens = self._block_size / max(1, len(spec.kv_groups))
        self._snapshot_blocks = spec.snapshot_blocks
        self._groups = caches[0].staging.groups
        self._full = {at: each for at, each in self._groups.items() if not each.resume_columns(1)}
        self._first_tier = Tier.HOST if spec.kv and spec.kv.host_blocks else Tier.DISK
        self.is_gapped = is_gapped(spec)

    def first_column(self, depth: int) -> int:
        """The first that a start deeper than this hit may lack."""
        resumed = (group.resume_columns(depth + 1) for group in self._groups.values())
        return min((columns.start for columns in resumed if columns), default=depth)

    def tokens(self, entries: Mapping[Place, Tier]) -> Tokens:
        """Their size, in tokens of every group."""
        blocks = Counter[Tier]()
        for place, tier in entries.items():
            blocks[tier] += self._snapshot_blocks if place.group == STATE else 1
        return {tier: count * self._block_tokens for tier, count in blocks.items()}

    def work(self, prefetch: Prefetch, hit: int, depth: int) -> int:
        """What a start at `depth` spares a request that has this hit: see `LoadChoice.work`."""
        start, end = hit * self._block_size, depth * self._block_size
        embeddings = self._unencoded(prefetch.states[0].request, start, end)
        return end - start + self._rates.as_tokens(embeddings)

    def saving(self, choice: LoadChoice) -> float:
        return self._rates.saving(choice.work, self.tokens(choice.missing), self._round_trip())

    def starts(self, prefetch: Prefetch, attention_rank: int) -> list[LoadChoice]:
        """Every start that is deeper than the device's hit, and the deepest for its tiers."""
        return list(self._choices(prefetch, attention_rank, self._groups))

    def rounds(self, prefetch: Prefetch, attention_rank: int) -> list[LoadChoice]:
        """The same of the full groups alone. What else is needed depends on where a prompt ends."""
        return list(self._choices(prefetch, attention_rank, self._full)) if self._full else []

    def _choices(
        self, prefetch: Prefetch, attention_rank: int, groups: Mapping[int, KVGroup]
    ) -> Iterator[LoadChoice]:
        names, cache = prefetch.names, self._caches[attention_rank]
        if not (prefetch.own or prefetch.peer):  # as for most requests
            had = prefetch.had.get(attention_rank, 0)
            if not had or had <= cache.lookup(prefetch.states[0]).depth:
                return
        device = {at: cache.staging.cached(at).keys() & names for at in groups}
        hit = best = _deepest(groups, device, prefetch)
        if hit == len(names):
            return
        for offer, peer in self._offers(prefetch, attention_rank):
            found = {at: device[at] | offer.get(at, {}).keys() for at in groups}
            if (depth := _deepest(groups, found, prefetch)) <= best:
                continue
            best = depth
            places = [Place(c, at) for at, each in groups.items() for c in each.hit_columns(depth)]
            places.sort()
            missing = {
                place: offer[place.group][names[place.column]]
                for place in places
                if names[place.column] not in device[place.group]
            }
            spared = (depth - hit) * self._block_size
            yield LoadChoice(depth, spared, self.work(prefetch, hit, depth), places, missing, peer)

    def _offers(self, prefetch: Prefetch, attention_rank: int) -> Iterator[tuple[Offer, Peer]]:
        """Host memory; that and the disk; and both with each of the source's attention ranks."""
        own: Offer = {}
        had, answer = prefetch.had.get(attention_rank, 0), prefetch.own.get(attention_rank, {})
        for at, group in self._groups.items():
            names = prefetch.names[group.hit_columns(had).start : had]
            own[at] = dict.fromkeys(names, self._first_tier)
            own[at] |= {n: max(tier, self._first_tier) for n, tier in answer.get(at, {}).items()}
        if any(Tier.DISK in each.values() for each in own.values()):
            yield {at: {n: t for n, t in own[at].items() if t is Tier.HOST} for at in own}, ()
        yield own, ()
        for peer_rank, offer in prefetch.peer.items():
            yield {at: offer.get(at, {}) | own[at] for at in own}, prefetch.peers[peer_rank]


def _deepest(
    groups: Mapping[int, KVGroup], found: Mapping[int, set[bytes]], prefetch: Prefetch
) -> int:
    """A shorter prefix needs other blocks of a window, so go round until no group objects."""
    names = prefetch.names
    depth, before = len(names), None
    while depth != before:
        before, depth = depth, prefetch.inner_depths.get(depth, depth)
        for at, group in groups.items():
            depth = group.longest_hit(found[at], names, depth)
    return depth
