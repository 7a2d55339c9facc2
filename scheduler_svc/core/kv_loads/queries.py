"""Asks the replica's tiers, and a request's source, which entries of its prefix they hold.

A source that is still computing the prompt is followed: each query starts at the first block that
it has not shown, and waits there for that block. When its prefill has ended, a last query covers
the whole prompt, for the windows and the snapshot.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from octavo_core.protocol.kv_transfer import STATE, KVHoldings, KVQuery, Tier
from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.kv_loads.prefetch import Offer, Prefetch
from scheduler_svc.core.kv_loads.rates import Rates

# After so many answers in a row that show nothing new, only the end of the prefill is waited for.
MAX_EMPTY_ANSWERS = 256

_TIERS = list(Tier)


class _Asked(NamedTuple):
    prefetch: Prefetch
    column: int  # of the first name
    attention_rank: int  # the source's, if it is asked
    of_peer: bool
    waits: bool = False
    empty_answers: int = 0


class Queries:
    def __init__(self, spec: ReplicaSpec, first_column: Callable[[int], int], rates: Rates) -> None:
        self._rates = rates
        self._rows = [*range(len(spec.kv_groups)), STATE]
        self._first_column = first_column
        self._ids = count()
        self._unsent: list[KVQuery] = []
        self._asked: dict[int, _Asked] = {}

    def take(self) -> list[KVQuery]:
        queries, self._unsent = self._unsent, []
        return queries

    def ask_tiers(self, prefetch: Prefetch, hits: Sequence[int]) -> list[int]:
        """`hits` are the device's, by attention rank. Returns the ids of the queries."""
        return [
            self._send(_Asked(prefetch, self._first_column(hit), attention_rank, of_peer=False))
            for attention_rank, hit in enumerate(hits)
        ]

    def ask_source(self, prefetch: Prefetch, hits: Sequence[int]) -> list[int]:
        """Likewise, but without those that wait for a prefill."""
        ranks = range(len(prefetch.peers))
        column, waits = self._first_column(min(hits)), prefetch.awaits_prefill
        ids = [self._send(_Asked(prefetch, column, each, True, waits)) for each in ranks]
        return [] if waits else ids

    def awaits_tiers(self, prefetch: Prefetch) -> bool:
        return any(not self._asked[each].of_peer for each in prefetch.awaited)

    def stop_awaiting_source(self, prefetch: Prefetch) -> None:
        prefetch.awaits_prefill = False
        prefetch.awaited -= {each for each in prefetch.awaited if self._asked[each].of_peer}

    def answer(self, holdings: KVHoldings) -> Prefetch | None:
        """Returns the prefetch that has learnt something."""
        if (asked := self._asked.pop(holdings.id, None)) is None:
            return None
        prefetch = asked.prefetch
        prefetch.awaited.discard(holdings.id)
        if not prefetch.states or (asked.of_peer and not prefetch.peers):
            return prefetch
        if asked.waits and not prefetch.awaits_prefill:
            return None  # the last query may have been answered already
        if holdings.error:
            if asked.of_peer:
                self._rates.failed(Tier.PEER)
                self.stop_awaiting_source(prefetch)
                prefetch.drop_source()
            return prefetch
        offer, shown = self._read(asked, holdings)
        offers = prefetch.peer if asked.of_peer else prefetch.own
        if asked.waits:
            self._follow(asked, shown)
            for group, tiers in offer.items():
                offers.setdefault(asked.attention_rank, {}).setdefault(group, {}).update(tiers)
            return prefetch if offer else None
        offers.pop(asked.attention_rank, None)
        if offer:
            offers[asked.attention_rank] = offer
        return prefetch

    def _read(self, asked: _Asked, holdings: KVHoldings) -> tuple[Offer, int]:
        """Also returns how many names there are up to the last of which anything is held."""
        if not holdings.tiers.any():
            return {}, 0
        names, offer = asked.prefetch.names[asked.column :], {}
        tiers = holdings.tiers.reshape(len(self._rows), len(names))
        if asked.of_peer:
            tiers = np.where(tiers, Tier.PEER, Tier.NONE)
        for group, row in zip(self._rows, tiers.tolist(), strict=True):
            offer[group] = {name: _TIERS[t] for name, t in zip(names, row, strict=True) if t}
        return offer, int(tiers.nonzero()[1].max()) + 1

    def _follow(self, asked: _Asked, shown: int) -> None:
        column, empty = asked.column + shown, 0 if shown else asked.empty_answers + 1
        if column < len(asked.prefetch.names) and empty < MAX_EMPTY_ANSWERS:
            self._send(asked._replace(column=column, empty_answers=empty))

    def _send(self, asked: _Asked) -> int:
        prefetch, attention_rank = asked.prefetch, asked.attention_rank
        query = KVQuery(
            id=next(self._ids),
            attention_rank=0 if asked.of_peer else attention_rank,  # any could reach the source
            names=prefetch.names[asked.column :],
            peer=prefetch.peers[attention_rank] if asked.of_peer else (),
            waits=asked.waits,
        )
        self._asked[query.id] = asked
        self._unsent.append(query)
        return query.id
