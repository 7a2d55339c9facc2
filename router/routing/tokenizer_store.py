"""The tokenizers of the fleet's pools, each fetched once from a scheduler that has it."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from octavo_core.protocol.pooling import Task
from octavo_core.protocol.replica import ModelSpec
from octavo_core.structured.grammar import warm_up_grammars
from octavo_core.text.tokenizer import Tokenizer
from router.routing.pool import Pool
from router.routing.scheduler_client import SchedulerClient

logger = logging.getLogger(__name__)

REFETCH_SECONDS = 2.0


class TokenizerStore:
    def __init__(
        self,
        clients: Callable[[], Iterable[SchedulerClient]],
        pools: Callable[[], Iterable[Pool]],
        on_fetched: Callable[[], None],
        warms_up_grammars: bool,
    ) -> None:
        self.by_digest: dict[str, Tokenizer] = {}
        self._clients = clients
        self._pools = pools
        self._on_fetched = on_fetched
        self._warms_up_grammars = warms_up_grammars
        self._fetching: set[str] = set()

    def is_ready(self, model: ModelSpec) -> bool:
        """A model without a tokenizer always is."""
        return not model.tokenizer_digest or model.tokenizer_digest in self.by_digest

    def need(self, model: ModelSpec, tasks: asyncio.TaskGroup) -> None:
        digest = model.tokenizer_digest
        if not self.is_ready(model) and digest not in self._fetching:
            self._fetching.add(digest)
            tasks.create_task(self._fetch(digest))

    def forget_unused(self) -> None:
        used = {pool.model.tokenizer_digest for pool in self._pools()}
        for digest in self.by_digest.keys() - used:
            del self.by_digest[digest]

    async def _fetch(self, digest: str) -> None:
        """Ask each scheduler that has it in turn, for as long as any does."""
        try:
            while sources := [each for each in self._clients() if _offers(each, digest)]:
                for client in sources:
                    try:
                        bundle = await client.fetch_tokenizer(digest)
                        self.by_digest[digest] = await self._load(digest, bundle)
                    except Exception as error:  # one model's broken files must not stop the rest
                        logger.error(
                            "No tokenizer %.12s from %s: %s.", digest, client.address, error
                        )
                    else:
                        return self._on_fetched()
                await asyncio.sleep(REFETCH_SECONDS)
        finally:
            self._fetching.discard(digest)

    async def _load(self, digest: str, bundle: bytes) -> Tokenizer:
        tokenizer = await asyncio.to_thread(Tokenizer, bundle)
        for pool in list(self._pools()):
            generates = pool.model.task is Task.GENERATE
            if self._warms_up_grammars and generates and pool.model.tokenizer_digest == digest:
                await asyncio.to_thread(warm_up_grammars, tokenizer, pool.model)
        return tokenizer


def _offers(client: SchedulerClient, digest: str) -> bool:
    return any(each.spec.model.tokenizer_digest == digest for each in client.replicas.values())
