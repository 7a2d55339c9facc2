"""The loads under way: from the plan that carries one until the replica reports its end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from octavo_core.protocol.kv_transfer import KVEntries, KVLoad, KVLoaded, Tier
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.staging import Filling, Place
from scheduler_svc.core.kv_loads.choice import Chooser, LoadChoice
from scheduler_svc.core.kv_loads.prefetch import LoadReceipt, Peer, Prefetch
from scheduler_svc.core.kv_loads.rates import Rates, Tokens
from scheduler_svc.core.observer import LoadOutcome, PlannerObserver


@dataclass(slots=True, eq=False)
class _Transfer:
    prefetch: Prefetch
    attention_rank: int
    choice: LoadChoice
    hit: int  # before it took its blocks, which may have cost that hit its window or snapshot
    filling: Filling
    keys: set[tuple[int, bytes]]
    expected_seconds: float
    way: tuple[int, Tier, Peer]  # its attention rank, and where it loads from
    plan: int  # rises with the plan that carries it
    # The tokens that came the same way for loads that began and ended within its time.
    beside: float = 0.0
    cancelled: bool = False
    followers: list[Prefetch] = field(default_factory=list)  # that want some of its entries


class Transfers:
    def __init__(
        self,
        caches: Sequence[KVCacheManager],
        chooser: Chooser,
        rates: Rates,
        observer: Callable[[], PlannerObserver],
    ) -> None:
        self._caches = caches
        self._chooser = chooser
        self._rates = rates
        self._observer = observer
        self._ids = count()
        self._plan = 0
        self._cut_short_at = -1  # the latest `_plan` at which an error ended a load
        self._under_way: dict[int, _Transfer] = {}
        # By attention rank, and of which the replica has not been told.
        self._new: dict[int, list[KVLoad]] = defaultdict(list)
        self._cancelled: dict[int, list[int]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._under_way)

    @property
    def has_news(self) -> bool:
        return bool(self._new or self._cancelled)

    def take_changes(self, attention_rank: int) -> tuple[Sequence[KVLoad], Sequence[int]]:
        self._plan += 1
        return self._new.pop(attention_rank, ()), self._cancelled.pop(attention_rank, ())

    def is_loading(self, prefetch: Prefetch) -> bool:
        """Whether the load that it waits for is its own."""
        return prefetch.load is not None and self._under_way[prefetch.load].prefetch is prefetch

    def returns_blocks(self, attention_rank: int | None = None) -> bool:
        """Whether a cancelled load is yet to give its blocks back."""
        cancelled = (each for each in self._under_way.values() if each.cancelled)
        return any(attention_rank in (None, each.attention_rank) for each in cancelled)

    def follow(self, prefetch: Prefetch, attention_rank: int, choice: LoadChoice) -> bool:
        """Let it wait for a load that brings half of what it lacks, if there is one.

        Not for one from a peer that it would not use itself, which may be frozen.
        """
        keys = _keys(prefetch, choice) if self._under_way else set()
        for load_id, transfer in self._under_way.items():
            is_alike = transfer.choice.peer in ((), choice.peer)
            is_alike = is_alike and transfer.attention_rank == attention_rank
            if is_alike and 2 * len(keys & transfer.keys) >= len(keys):
                transfer.followers.append(prefetch)
                prefetch.load, prefetch.depth = load_id, choice.depth
                return True
        return False

    def start(self, prefetch: Prefetch, choice: LoadChoice) -> None:
        """For a prefetch whose owner has room on its attention rank."""
        assert prefetch.owner
        attention_rank, names = prefetch.attention_rank, prefetch.names
        hit = self._caches[attention_rank].lookup(prefetch.owner).depth
        filling = self._caches[attention_rank].stage(prefetch.owner, names, choice.places)
        expected = self._rates.load_seconds(self._chooser.tokens(choice.missing))
        ahead = sum(each.expected_seconds for each in self._under_way.values())
        deadline = self._rates.deadline(choice.work, expected + ahead)
        load_id, keys = next(self._ids), _keys(prefetch, choice)
        prefetch.load, prefetch.depth = load_id, choice.depth
        way = attention_rank, choice.source, choice.peer
        self._under_way[load_id] = _Transfer(
            prefetch, attention_rank, choice, hit, filling, keys, expected, way, self._plan
        )
        entries = KVEntries(
            groups=np.array([place.group for place in filling.blocks], np.int32),
            names=[names[place.column] for place in filling.blocks],
            depths=np.array([place.column + 1 for place in filling.blocks], np.int32),
            block_ids=np.array([b for each in filling.blocks.values() for b in each], np.int32),
        )
        load = KVLoad(id=load_id, entries=entries, peer=choice.peer, seconds=deadline)
        self._new[attention_rank].append(load)

    def cancel(self, prefetch: Prefetch) -> None:
        """Its own load, if it has one. It goes on waiting for that to end."""
        if prefetch.load is None or not self.is_loading(prefetch):
            return
        if not (transfer := self._under_way[prefetch.load]).cancelled:
            transfer.cancelled = True
            self._cancelled[transfer.attention_rank].append(prefetch.load)

    def finish(self, loaded: KVLoaded) -> list[Prefetch]:
        """Returns those that were waiting for it."""
        transfer = self._under_way.pop(loaded.id)
        prefetch, attention_rank = transfer.prefetch, transfer.attention_rank
        sources = zip(transfer.filling.blocks, loaded.sources.tolist(), strict=False)
        arrived = {place: max(Tier(tier), Tier.HOST) for place, tier in sources if tier}
        self._cache(transfer, arrived)
        if loaded.id in self._cancelled.get(attention_rank, ()):  # it has ended by itself
            self._cancelled[attention_rank].remove(loaded.id)
            if not self._cancelled[attention_rank]:
                del self._cancelled[attention_rank]
        if not transfer.cancelled and len(arrived) < len(transfer.filling.blocks):
            self._fell_short(transfer, arrived, loaded)
        self._measure(transfer, arrived, loaded)
        for each in (waiting := [prefetch, *transfer.followers]):
            each.load = None
        return waiting

    def _cache(self, transfer: _Transfer, arrived: dict[Place, Tier]) -> None:
        prefetch, cache = transfer.prefetch, self._caches[transfer.attention_rank]
        before = cache.lookup(prefetch.states[0]).depth if prefetch.states else 0
        cache.cache_loaded(
            None if transfer.cancelled else prefetch.owner, transfer.filling, arrived
        )
        if not (arrived and prefetch.states):
            return
        receipt = prefetch.receipts.setdefault(transfer.attention_rank, LoadReceipt())
        for (column, _), tier in arrived.items():
            receipt.note_arrival(column, tier)
        # Before a window or a snapshot, even the columns that were not loaded are spared.
        default = max(arrived.values()) if self._chooser.is_gapped else None
        after = cache.lookup(prefetch.states[0]).depth
        receipt.note_gain(range(max(before, transfer.hit), after), default)

    def _fell_short(
        self, transfer: _Transfer, arrived: dict[Place, Tier], loaded: KVLoaded
    ) -> None:
        prefetch = transfer.prefetch
        prefetch.setbacks += 1
        for column, group in transfer.filling.blocks.keys() - arrived.keys():
            prefetch.forget(transfer.attention_rank, group, prefetch.names[column])
        if loaded.error and transfer.choice.peer:
            prefetch.drop_source()

    def _measure(self, transfer: _Transfer, arrived: dict[Place, Tier], loaded: KVLoaded) -> None:
        outcome: LoadOutcome = "partial" if arrived else "failed"
        if transfer.cancelled:
            outcome = "cancelled"
        elif len(arrived) == len(transfer.filling.blocks):
            outcome = "complete"
        tokens = self._chooser.tokens(arrived)
        self._note_rate(transfer, tokens, loaded)
        source, total = max(tokens, default=transfer.choice.source), round(sum(tokens.values()))
        self._observer().kv_loaded(source, outcome, total, loaded.seconds)

    def _note_rate(self, transfer: _Transfer, tokens: Tokens, loaded: KVLoaded) -> None:
        """Loads share a tier as prompts share the steps, so its rate is that of them all."""
        if loaded.error and not transfer.cancelled:
            if transfer.plan <= self._cut_short_at:
                return  # one frozen peer is one sample, however many loads it has caught
            self._cut_short_at = self._plan - 1
        source = transfer.choice.source
        asked = self._chooser.tokens(transfer.choice.missing)[source]
        if source in tokens and source is max(tokens):
            self._rates.loaded(tokens, loaded.seconds, asked, transfer.beside)
            for other in self._under_way.values():
                if other.way == transfer.way and other.plan <= transfer.plan:
                    other.beside += tokens[source]
        elif tokens and loaded.sources.all():  # the entries have changed tiers since the query
            self._rates.loaded(tokens, loaded.seconds, 0, 0)
        elif loaded.error and not transfer.cancelled:  # a mere miss says nothing of any speed
            self._rates.failed(source)


def _keys(prefetch: Prefetch, choice: LoadChoice) -> set[tuple[int, bytes]]:
    return {(group, prefetch.names[column]) for column, group in choice.missing}
