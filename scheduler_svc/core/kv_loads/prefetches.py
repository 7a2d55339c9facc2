"""What each waiting request should do about its KV: wait for news, load some, or compute it."""

from collections.abc import Callable, Sequence

from octavo_core.protocol.kv_transfer import Handover, KVReport
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.prefix_cache import Hit, shared_depth
from scheduler_svc.core.kv_loads.choice import Chooser, LoadChoice, Unencoded
from scheduler_svc.core.kv_loads.prefetch import Prefetch
from scheduler_svc.core.kv_loads.queries import Queries
from scheduler_svc.core.kv_loads.rates import Rates
from scheduler_svc.core.kv_loads.tier_filter import TierFilter
from scheduler_svc.core.kv_loads.transfers import Transfers
from scheduler_svc.core.observer import PlannerObserver
from scheduler_svc.core.request_state import RequestState

MAX_SETBACKS = 4  # after which a request computes what it lacks
STALE_SECONDS = 2.0  # of the replica's work, after which a request near its turn asks again


class Prefetches:
    def __init__(
        self,
        spec: ReplicaSpec,
        caches: Sequence[KVCacheManager],
        round_trip: Callable[[], float],
        observer: Callable[[], PlannerObserver],
        unencoded: Unencoded,
    ) -> None:
        self.by_state: dict[RequestState, Prefetch] = {}
        self.rates = Rates()
        self._chooser = Chooser(spec, caches, self.rates, round_trip, unencoded)
        self.tiers = TierFilter(spec)
        self.queries = Queries(spec, self._chooser.first_column, self.rates)
        self.transfers = Transfers(caches, self._chooser, self.rates, observer)
        self._spec = spec
        self._caches = caches
        self._round_trip = round_trip
        self._observer = observer
        self._pulling: dict[Prefetch, None] = {}  # those that came with a source

    # ---- A request's way through ----

    def add(self, states: Sequence[RequestState], now: float) -> None:
        """Requests with the same tokens have begun to wait."""
        first = states[0]
        source = None if first.preempted else first.request.kv_source
        if not self._spec.kv or not (source or self.tiers.has_tiers or self._pulling):
            return
        names = self._caches[0].reusable_hashes(first)
        if not names or not self._caches[0].can_stage(first):
            return
        addresses, shards = source.addresses if source else (), self._spec.kv.shards
        peers = [addresses[at * shards :][:shards] for at in range(len(addresses) // shards)]
        is_split = bool(source and peers and source.handover is Handover.SPLIT)
        prefetch = Prefetch(list(states), names, peers, is_split, is_split, first.inner_depths)
        self.by_state.update(dict.fromkeys(states, prefetch))
        hits = self._lookup(prefetch)
        prefetch.awaited.update(self._ask(prefetch, hits, now))
        if peers:
            self._pulling[prefetch] = None
        else:
            self._find_leader(prefetch, max(hit.depth for hit in hits))

    def remove(self, state: RequestState) -> None:
        prefetch = self.by_state.pop(state)
        prefetch.states.remove(state)
        state.wants_load = False
        if not prefetch.states:
            self._pulling.pop(prefetch, None)

    def ask_if_stale(self, prefetch: Prefetch, now: float) -> None:
        """It does not wait for these answers, which would cost it its place."""
        is_busy = prefetch.owner or prefetch.awaited or prefetch.is_on_its_way
        if not is_busy and now - prefetch.asked_at > STALE_SECONDS:
            self._ask(prefetch, self._lookup(prefetch), now)

    def prefill_ended(self, prefetch: Prefetch) -> None:
        if prefetch.awaits_prefill:
            prefetch.awaits_prefill = False
            if max(depths := self._depths(prefetch)) < len(prefetch.names):
                prefetch.awaited.update(self.queries.ask_source(prefetch, depths))

    def take_report(self, report: KVReport) -> list[Prefetch]:
        """Returns those for which it has news."""
        self.tiers.note_report(report)
        news = [each for loaded in report.loaded for each in self.transfers.finish(loaded)]
        news += filter(None, map(self.queries.answer, report.holdings))
        return [each for each in dict.fromkeys(news) if each.states]

    def waits_for_leader(self, prefetch: Prefetch) -> bool:
        if (leader := prefetch.leader) is None:
            return False
        name = prefetch.names[prefetch.shared_depth - 1]
        has_come = any(name in cache.staging.cached(0) for cache in self._caches)
        if not leader.is_pulling or (has_come and not self._chooser.is_gapped):
            prefetch.leader = None
        return prefetch.leader is not None

    def _lookup(self, prefetch: Prefetch) -> list[Hit]:
        return [cache.lookup(prefetch.states[0]) for cache in self._caches]

    def _depths(self, prefetch: Prefetch) -> list[int]:
        return [hit.depth for hit in self._lookup(prefetch)]

    def _ask(self, prefetch: Prefetch, hits: list[Hit], now: float) -> list[int]:
        prefetch.asked_at = now
        depths = [hit.depth for hit in hits]
        for attention_rank, depth in enumerate(depths if self.tiers.has_tiers else ()):
            if depth > prefetch.had.get(attention_rank, 0):
                prefetch.had[attention_rank] = depth
        if max(depths) == len(prefetch.names):
            prefetch.awaits_prefill = False
            return []
        if not (prefetch.peers or any(self.tiers.may_deepen(prefetch.names, hit) for hit in hits)):
            return []
        lacking = self._chooser.work(prefetch, max(depths), len(prefetch.names))
        if not prefetch.is_split and self.rates.is_too_short(lacking, self._round_trip()):
            return []
        # With a source it waits anyway, and the tiers may have what follows the source's part.
        ids = self.queries.ask_tiers(prefetch, depths) if self.tiers.has_tiers else []
        return ids + self.queries.ask_source(prefetch, depths)

    def _find_leader(self, prefetch: Prefetch, hit: int) -> None:
        """Another request whose pull will bring over half of what this one lacks.

        Not a less urgent split, whose prompt may be far back in its source's queue.
        """
        best, priority = (hit + len(prefetch.names)) // 2, prefetch.states[0].request.priority
        for other in self._pulling:
            if other.awaits_prefill and other.states[0].request.priority > priority:
                continue
            depth = shared_depth(prefetch.names, other.names)
            is_a_start = depth == len(other.names) or not self._chooser.is_gapped
            if depth > best and is_a_start and other.is_pulling:
                prefetch.leader, prefetch.shared_depth, best = other, depth, depth

    # ---- Whether to load ----

    def review(self, prefetch: Prefetch) -> dict[int, LoadChoice]:
        """What it would load on each attention rank. That is void once a block is allocated."""
        choices = self._choices(prefetch)
        if any(self.transfers.follow(prefetch, *each) for each in choices.items()):
            choices = {}
        prefetch.set_wants_load(bool(choices))
        return choices

    def _choices(self, prefetch: Prefetch) -> dict[int, LoadChoice]:
        if prefetch.load is not None or self.queries.awaits_tiers(prefetch):
            return {}
        if prefetch.setbacks >= MAX_SETBACKS:
            self.queries.stop_awaiting_source(prefetch)
            return {}
        ranks = [prefetch.attention_rank] if prefetch.owner else range(len(self._caches))
        starts = {rank: self._chooser.starts(prefetch, rank) for rank in ranks}
        choices = {rank: best for rank in ranks if (best := self._best(prefetch, starts[rank]))}
        if prefetch.awaited or prefetch.awaits_prefill:
            depths = [*self._depths(prefetch), *(choice.depth for choice in choices.values())]
            if max(depths) == len(prefetch.names):  # the source can add nothing
                self.queries.stop_awaiting_source(prefetch)
            elif prefetch.awaited:
                return {}
            else:
                rounds = {rank: self._chooser.rounds(prefetch, rank) for rank in ranks}
                return {rank: each[-1] for rank, each in rounds.items() if each}
        if not choices and not prefetch.declined and not prefetch.owner and any(starts.values()):
            deepest = max((each[-1] for each in starts.values() if each), key=lambda c: c.depth)
            prefetch.declined = True
            if self.rates.is_probe_due(deepest.source):
                prefetch.probes = True
                return self._choices(prefetch)
            self._observer().kv_declined(deepest.source, deepest.spared)
        return choices

    def _best(self, prefetch: Prefetch, starts: list[LoadChoice]) -> LoadChoice | None:
        if not starts:
            return None
        if prefetch.is_split or prefetch.probes:  # for a split, the router has decided
            return starts[-1]
        best = max(starts, key=self._chooser.saving)
        return best if self._chooser.saving(best) > 0 else None
