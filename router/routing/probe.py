"""A small request of the router's own, to see whether a replica can answer one."""

import asyncio
import random

import numpy as np

from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Request, Sampling, Update
from router.routing.pool import Replica
from router.routing.scheduler_client import SchedulerClient

LABEL = "probe"
PROMPT_TOKENS = 8
OUTPUT_TOKENS = 2  # one from a prefill and one from a decode
LOW_IDS = 256  # high ids may be padding that was never trained


class _Ending:
    def __init__(self) -> None:
        self.update: asyncio.Future[Update] = asyncio.get_running_loop().create_future()

    def receive_tokens(self, request_id: int, offset: int, tokens: list[int], now: float) -> bool:
        return True

    def receive(self, update: Update, now: float) -> None:
        if update.end and not self.update.cancelled():
            self.update.set_result(update)


async def probe(client: SchedulerClient, replica: Replica, request_id: int) -> Update:
    """Its last update. No queue refuses it, and a replica that hangs is its scheduler's to drop."""
    request, ending = _request(replica.spec.model, request_id), _Ending()
    client.submit(replica, [request], len(request.prompt), ending, requeued=True)
    return await ending.update


def _request(model: ModelSpec, request_id: int) -> Request:
    """A new prompt each time, so that no cache answers for the model."""
    length = max(1, min(PROMPT_TOKENS, model.max_model_len - OUTPUT_TOKENS))
    max_tokens = 1 if model.pooling else min(OUTPUT_TOKENS, model.max_model_len - length)
    prompt = np.array(random.choices(range(min(LOW_IDS, model.vocab_size)), k=length), np.int32)
    root = cache_root(model.identity, tenant=LABEL)
    return Request(
        id=request_id,
        prompt=prompt,
        sampling=Sampling(max_tokens=max_tokens),
        cache_root=root,
        prompt_hashes=hash_blocks(root, prompt, model.block_size),
        tenant=LABEL,
        label=LABEL,
    )
