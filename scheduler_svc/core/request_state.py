"""How far one request has come: what is confirmed, and what is only planned."""

from dataclasses import dataclass, field

import numpy as np

from octavo_core.protocol.hashing import hash_blocks
from octavo_core.protocol.request import End, Ints, Logprobs, Request
from scheduler_svc.core.request_blocks import RequestBlocks
from scheduler_svc.core.row_table import RowTable


class RequestState:
    """The confirmed side. It outlives preemption.

    While it runs, up to a block of its latest output waits in the `RowTable`.
    """

    __slots__ = (
        "_hashes",
        "_hashes_with_next",
        "aged",
        "arrival",
        "awaited",
        "computed_before",
        "index",
        "inner_depths",
        "limit",
        "num_tokens",
        "output",
        "parked",
        "preempted",
        "queued_at",
        "request",
        "running",
        "wants_load",
    )

    def __init__(self, request: Request, arrival: int = 0, index: int = 0) -> None:
        self.request = request
        self.arrival = arrival  # counts prompts, so the choices of one have the same
        self.index = index  # among those choices
        self.output = list(request.output)
        self.num_tokens = len(request.prompt) + len(self.output)
        self.limit = len(request.prompt) + request.sampling.max_tokens
        self.running: RunningRequest | None = None
        self.preempted = False
        self.computed_before = 0  # the tokens that it had before a preemption, and has paid for
        self.queued_at = 0.0  # by `FairQueue.now`
        self.aged = False  # see `PriorityQueue`
        self.parked = False  # it waits for its adapter to get a slot
        self.wants_load = False  # it is to load KV before its admission; see `KVLoader`
        # Another request's blocks, and the depth to which it lets that one compute its prefix.
        self.awaited: tuple[RequestBlocks, int] | None = None
        # No hit may end at these depths, which are inside a two-way piece of an image. Each maps
        # to the greatest one before it at which one may.
        self.inner_depths: dict[int, int] = {}
        self._hashes = list(request.prompt_hashes)
        self._hashes_with_next: list[bytes] = []

    @property
    def wants_prompt_logprobs(self) -> bool:
        # Once there is output, they have been delivered.
        return self.request.sampling.prompt_logprobs is not None and not self.output

    def tokens(self) -> Ints:
        return np.concatenate([self.request.prompt, np.array(self.output, np.int32)])

    def hashes(self, block_size: int, start: int = 0) -> list[bytes]:
        """The hashes of its full blocks of known tokens, from block `start` on."""
        done = len(self._hashes)
        if done < self.num_tokens // block_size:
            parent = self._hashes[-1] if done else self.request.cache_root
            first = done * block_size - len(self.request.prompt)  # in the output
            rest = self.output[first:] if first >= 0 else self.tokens()[done * block_size :]
            self._hashes += hash_blocks(
                parent, rest, block_size, self.request.images, done * block_size
            )
        return self._hashes[start:]

    def hashes_with_next(self, block_size: int, start: int = 0) -> list[bytes]:
        """The same, each followed by the token after its block, as far as that is known."""
        known, prompt = self._hashes_with_next, self.request.prompt
        count = (self.num_tokens - 1) // block_size - len(known)
        for block_hash in self.hashes(block_size, len(known))[:count] if count else ():
            at = (len(known) + 1) * block_size
            token = prompt.item(at) if at < len(prompt) else self.output[at - len(prompt)]
            # Every image begins with the same token, and the block before does not cover it.
            image = next((each for each in self.request.images if each.start == at), None)
            known.append(block_hash + (image.digest[:4] if image else token.to_bytes(4, "little")))
        return known[start:]

    def extend(self, tokens: list[int]) -> None:
        """Add tokens of which none ends the request."""
        self.output += tokens
        self.num_tokens += len(tokens)

    def append(self, sampled: list[int]) -> tuple[list[int], End | None]:
        """Add tokens up to the first that ends the request. Returns those kept, and the end."""
        sampling = self.request.sampling
        for count, token in enumerate(sampled, 1):
            self.output.append(token)
            self.num_tokens += 1
            if token in sampling.stop_ids:
                return sampled[:count], End.STOP
            if self.num_tokens >= self.limit:
                return sampled[:count], End.LENGTH
        return sampled, None


@dataclass(slots=True, eq=False)
class RunningRequest:
    """The planned side: one stay on the replica, from admission to the end or a preemption."""

    state: RequestState
    table: RowTable
    row: int
    attention_rank: int  # which has its row and its blocks
    blocks: RequestBlocks
    prefill_left: int  # known at admission and not yet planned
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def num_scheduled_tokens(self) -> int:
        return self.table.scheduled.item(self.row)

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens it may be asked to sample."""
        return self.table.most_scheduled.item(self.row) - self.num_scheduled_tokens
