"""How far one request has come: what is confirmed, and what is only planned."""

from dataclasses import dataclass, field

import numpy as np

from octavo_core.protocol.hashing import hash_blocks
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.request import End, Ints, Logprobs, Request, Update
from scheduler_svc.core.request_blocks import RequestBlocks


class RequestState:
    """The confirmed side. It outlives preemption."""

    __slots__ = (
        "_hashes",
        "arrival",
        "awaited",
        "index",
        "limit",
        "num_tokens",
        "output",
        "preempted",
        "request",
        "running",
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
        # Another request's blocks, and the depth to which it lets that one compute its prefix.
        self.awaited: tuple[RequestBlocks, int] | None = None
        self._hashes = request.prompt_hashes

    @property
    def wants_prompt_logprobs(self) -> bool:
        # Once there is output, they have been delivered.
        return self.request.sampling.prompt_logprobs is not None and not self.output

    def tokens(self, start: int = 0) -> Ints:
        prompt = self.request.prompt
        output = np.array(self.output[max(0, start - len(prompt)) :], dtype=np.int32)
        return np.concatenate([prompt[start:], output])

    def hashes(self, block_size: int, start: int = 0) -> list[bytes]:
        """The hashes of its full blocks of known tokens, from block `start` on."""
        done = len(self._hashes)
        if done < self.num_tokens // block_size:
            parent = self._hashes[-1] if done else self.request.cache_root
            more = hash_blocks(parent, self.tokens(done * block_size), block_size)
            self._hashes = [*self._hashes, *more]  # a new list: choices share the prompt's
        return list(self._hashes[start:])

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
    """The planned side: one stay on the replica, from admission to the end or a preemption.

    A plan remembers these, not requests, so a result from before a preemption is recognised.
    """

    state: RequestState
    row: int
    blocks: RequestBlocks
    # Tokens with KV once every plan in flight has run. An upper bound: drafts may be rejected.
    num_scheduled_tokens: int
    prefill_left: int  # known at admission and not yet planned
    in_flight: int = 0  # plans that name it and have no result yet
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens it may be asked to sample. The last one never needs KV."""
        return self.state.limit - self.num_scheduled_tokens - 1

    def confirm(self, sampled: list[int], drafts: int, result: StepResult, entry: int) -> Update:
        """Take the tokens of an entry that was planned with `drafts` drafts."""
        state = self.state
        self.num_scheduled_tokens -= 1 + drafts - len(sampled)
        offset = len(state.output)
        kept, end = state.append(sampled)
        update = Update(state.request.id, offset, kept, end=end)
        if drafts:
            update.drafted = int(result.drafted[entry])
        if entry in result.logprobs:
            update.logprobs = result.logprobs[entry].head(len(kept))
        if self.prompt_logprobs:
            update.prompt_logprobs = Logprobs.join(self.prompt_logprobs)
            self.prompt_logprobs = []
        return update
