"""The loads under way: from the plan that carries one until the replica reports its end."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from octavo_core.protocol.kv_transfer import KVEntries, KVLoad, KVLoaded, Tier
from scheduler_svc.core.kv_cache.manager import KVCacheManager
from scheduler_svc.core.kv_cache.staging import Filling, Place
from scheduler_svc.core.kv_loads.choice import Choice, Chooser
from scheduler_svc.core.kv_loads.prefetch import Prefetch
from scheduler_svc.core.kv_loads.rates import Rates
from scheduler_svc.core.observer import LoadOutcome, PlannerObserver


@dataclass(slots=True, eq=False)
class _Transfer:
    prefetch: Prefetch
    attention_rank: int
    choice: Choice
    filling: Filling
    keys: set[tuple[int, bytes]]
    expected_seconds: float
    deadline: float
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
        return self._new.pop(attention_rank, ()), self._cancelled.pop(attention_rank, ())

    def is_loading(self, prefetch: Prefetch) -> bool:
        """Whether the load that it waits for is its own."""
        return prefetch.load is not None and self._under_way[prefetch.load].prefetch is prefetch

    def returns_blocks(self, attention_rank: int | None = None) -> bool:
        """Whether a cancelled load is yet to give its blocks back."""
        cancelled = (each for each in self._under_way.values() if each.cancelled)
        return any(attention_rank in (None, each.attention_rank) for each in cancelled)

    def follow(self, prefetch: Prefetch, attention_rank: int, choice: Choice) -> bool:
        """Let it wait for a load that brings any of the entries that it lacks, if there is one."""
        if not self._under_way:
            return False
        keys = _keys(prefetch, choice)
        for load_id, transfer in self._under_way.items():
            if transfer.attention_rank == attention_rank and not keys.isdisjoint(transfer.keys):
                transfer.followers.append(prefetch)
                prefetch.load = load_id
                return True
        return False

    def start(self, prefetch: Prefetch, choice: Choice, peer: tuple[str, ...]) -> None:
        """For a prefetch whose owner has room on its attention rank."""
        assert prefetch.owner
        attention_rank, names = prefetch.attention_rank, prefetch.names
        filling = self._caches[attention_rank].stage(prefetch.owner, names, choice.places)
        expected = self._rates.load_seconds(self._chooser.tokens(choice.missing))
        ahead = sum(each.expected_seconds for each in self._under_way.values())
        deadline = self._rates.deadline(choice.spared, expected + ahead)
        prefetch.load = load_id = next(self._ids)
        self._under_way[load_id] = _Transfer(
            prefetch, attention_rank, choice, filling, _keys(prefetch, choice), expected, deadline
        )
        entries = KVEntries(
            groups=np.array([place.group for place in filling.blocks], np.int32),
            names=[names[place.column] for place in filling.blocks],
            depths=np.array([place.column + 1 for place in filling.blocks], np.int32),
            block_ids=np.array([b for each in filling.blocks.values() for b in each], np.int32),
        )
        load = KVLoad(id=load_id, entries=entries, peer=peer, seconds=deadline)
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
        owner = None if transfer.cancelled else prefetch.owner
        self._caches[attention_rank].cache_loaded(owner, transfer.filling, arrived)
        if loaded.id in self._cancelled.get(attention_rank, ()):  # it has ended by itself
            self._cancelled[attention_rank].remove(loaded.id)
            if not self._cancelled[attention_rank]:
                del self._cancelled[attention_rank]
        for (column, _), tier in arrived.items():
            prefetch.sources[column] = max(tier, prefetch.sources.get(column, tier))
        if not transfer.cancelled and len(arrived) < len(transfer.filling.blocks):
            self._fell_short(transfer, arrived, loaded)
        self._measure(transfer, arrived, loaded)
        for each in (waiting := [prefetch, *transfer.followers]):
            each.load = None
        return waiting

    def _fell_short(
        self, transfer: _Transfer, arrived: dict[Place, Tier], loaded: KVLoaded
    ) -> None:
        prefetch = transfer.prefetch
        prefetch.setbacks += 1
        for column, group in transfer.filling.blocks.keys() - arrived.keys():
            prefetch.forget(transfer.attention_rank, group, prefetch.names[column])
        if loaded.error and transfer.choice.peer_rank is not None:
            prefetch.drop_source()

    def _measure(self, transfer: _Transfer, arrived: dict[Place, Tier], loaded: KVLoaded) -> None:
        outcome: LoadOutcome = "partial" if arrived else "failed"
        if transfer.cancelled:
            outcome = "cancelled"
        elif len(arrived) == len(transfer.filling.blocks):
            outcome = "complete"
        tokens, source = self._chooser.tokens(arrived), transfer.choice.source
        # What one peer's failure took says nothing of the next peer, nor a miss of any speed.
        if arrived and not (loaded.error and source is Tier.PEER):
            self._rates.loaded(tokens, loaded.seconds)
        elif source is not Tier.PEER and loaded.seconds >= transfer.deadline / 2:
            self._rates.loaded({source: 1}, loaded.seconds)
        total = round(sum(tokens.values()))
        self._observer().kv_loaded(max(tokens, default=source), outcome, total, loaded.seconds)


def _keys(prefetch: Prefetch, choice: Choice) -> set[tuple[int, bytes]]:
    return {(group, prefetch.names[column]) for column, group in choice.missing}
