"""What a replica can have of a prompt without computing it: from its own tiers, or from a peer.

A way counts only if it is quicker than computing there. A pull also waits for the KV that this
router has already asked its source to send. So the pulls of a hot prefix spread over its holders,
and stop when all of those are too far behind.
"""

import math
import time
from collections.abc import Container, Iterator
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kv_registry.lookup import Holders
from kv_registry.store import MAX_HOLDERS
from octavo_core.protocol.kv_transfer import KVRates
from router.routing.kv_costs import PULL_SECONDS
from router.routing.pool import Pool, Replica

# However quick it is, a pulled token is a second copy, which takes the room of another prefix. So a
# choice among replicas adds this share of computing it.
COPY_COST = 1 / 16


class Offer(NamedTuple):
    source: Replica
    tokens: int  # from the prompt's start
    seconds: float  # that a pull takes, apart from its tokens' time on the link

    def saving(self, rates: KVRates, held: int) -> float:
        """The seconds gained by a replica that has so many tokens already. It may be negative."""
        return max(0, self.tokens - held) * (1 / rates.compute - 1 / rates.peer) - self.seconds


class Supply:
    """For one prompt, at one moment."""

    def __init__(self, pool: Pool, holders: Holders, distrusted: Container[str]) -> None:
        self.holders = holders
        self._pool = pool
        self._distrusted = distrusted
        self._block_size = pool.model.block_size

    def restorable(self, replica: Replica, cached: int) -> tuple[int, float]:
        """How far its lower tiers extend the tokens on its device, and the seconds that takes."""
        holders, rates, seconds = self.holders, replica.rates, 0.0
        for depths, rate in ((holders.host, rates.host), (holders.disk, rates.disk)):
            more = depths.get(replica.id, 0) * self._block_size - cached
            if more > 0 and rate > rates.compute:
                cached, seconds = cached + more, seconds + more / rate
        return cached, seconds

    def held(self, replica: Replica) -> int:
        """The tokens that a replica is known to have, in the tiers that are worth reading."""
        cached = self.holders.device.get(replica.id, 0) * self._block_size
        return self.restorable(replica, cached)[0]

    def widely_held(self) -> int:
        """The tokens with more holders than Redis lists, which any replica is likely to have."""
        depths = self.holders.device.values()
        return sorted(depths)[-MAX_HOLDERS] * self._block_size if len(depths) >= MAX_HOLDERS else 0

    def best_offer(self, replica: Replica, held: int) -> Offer | None:
        """The pull that saves it most time, if any does. Of equals, the one unused for longest."""
        best, best_rank = None, (0.0, True, math.inf)
        for offer in self._offers(replica.layout, held):
            source = offer.source
            rank = offer.saving(replica.rates, held), not source.leaving, -source.sending_until
            if rank > best_rank and source.addresses != replica.addresses:
                best, best_rank = offer, rank
        return best

    def pull_savings(self, held: NDArray[np.float64]) -> NDArray[np.float64] | None:
        """For each replica of the pool: the tokens of computing that its best pull is worth."""
        if not any(self.holders):
            return None
        pool, least, savings = self._pool, int(held.min()), None
        for layout, is_alike in pool.layouts.items():
            # One offer stands for all: that which the layout's quickest puller would take.
            quickest = pool.replicas[int(np.where(is_alike, pool.pull_costs, np.inf).argmin())]
            offers = self._offers(layout, least, with_equals=False)
            offer = max(offers, key=methodcaller("saving", quickest.rates, least), default=None)
            if offer:
                saved = (offer.tokens - held) * ((1 - COPY_COST) - pool.pull_costs)
                saved -= offer.seconds * pool.compute_rates
                saved *= is_alike & (saved > 0) & (held < offer.tokens)
                savings = saved if savings is None else savings + saved
        return savings

    def _offers(self, layout: str, held: int, *, with_equals: bool = True) -> Iterator[Offer]:
        """One for each tier in which a trusted source has more tokens than are held."""
        device, host, disk = self.holders
        sources, block_size, now = self._pool.sources, self._block_size, time.monotonic()
        least = held
        for depths in self.holders:
            for replica_id, depth in depths.items():
                if (tokens := depth * block_size) <= least:
                    continue
                source = sources.get(replica_id)
                if source is None or source.layout != layout:
                    continue
                if replica_id in self._distrusted or not source.can_send:
                    continue
                delay = max(0.0, source.sending_until - now)
                if depths is disk:
                    in_memory = max(device.get(replica_id, 0), host.get(replica_id, 0)) * block_size
                    delay += max(0, tokens - max(in_memory, held)) / source.rates.disk
                yield Offer(source, tokens, PULL_SECONDS + delay)
                if not (delay or with_equals):  # only a deeper one could be better
                    least = tokens
