"""Answers a `KVQuery`: from the rank's own tiers at once, or from a peer in a thread of its own."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from gpu_worker.kv_connector.tiers import TieredStore
from gpu_worker.kv_connector.transport import NO_TRANSPORT, PeerFailed, Transport
from octavo_core.protocol.kv_transfer import KVHoldings, KVQuery, Tiers

logger = logging.getLogger(__name__)


class Queries:
    def __init__(self, store: TieredStore, transport: Transport | None, shard: int) -> None:
        self._store, self._transport, self._shard = store, transport, shard

    def ask(self, query: KVQuery, answered: Callable[[KVHoldings], None]) -> None:
        """Whatever happens, `answered` is called once."""
        if not query.peer:
            answered(self._answer(query))
            return
        asking = threading.Thread(
            target=lambda: answered(self._answer(query)), name="kv-query", daemon=True
        )
        try:
            asking.start()
        except RuntimeError as fault:  # the process may have no more threads
            answered(self._nothing(query, str(fault)))

    def _answer(self, query: KVQuery) -> KVHoldings:
        try:
            return KVHoldings(id=query.id, tiers=self._holdings(query))
        except PeerFailed as failure:
            return self._nothing(query, str(failure))
        except Exception as fault:
            logger.exception("A query about KV has failed, so its prefix will be computed.")
            return self._nothing(query, f"{type(fault).__name__}: {fault}")

    def _holdings(self, query: KVQuery) -> Tiers:
        if not query.peer:
            return self._store.holdings(query.names)
        if not self._transport:
            raise PeerFailed(NO_TRANSPORT)
        return self._transport.ask(query.peer[self._shard], query.names, query.waits)

    def _nothing(self, query: KVQuery, error: str) -> KVHoldings:
        tiers = np.zeros((self._store.shape.groups + 1) * len(query.names), np.uint8)
        return KVHoldings(id=query.id, tiers=tiers, error=error)
