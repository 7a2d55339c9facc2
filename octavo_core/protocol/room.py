"""What a replica could start at once, beyond the work that it has.

A router works this out from a load report, to see where a waiting request might go. The scheduler
works it out from the present load, and has the last word.
"""

import math

from octavo_core.protocol.replica import Load, ReplicaSpec

# A request behind more prefill than this many steps' budget would not start at once.
PREFILL_STEPS = 2


class Room:
    def __init__(self, spec: ReplicaSpec, load: Load) -> None:
        self._block_size = spec.model.block_size
        self._empty = not load.running + load.waiting
        self.rows = spec.max_num_seqs - load.running - load.waiting
        # Each running request is left a block to grow into.
        free = spec.tokens_in(load.free_blocks) - load.running * self._block_size
        self._kv_tokens: float = free - load.prefill_tokens
        # A request's KV is all on one attention rank.
        most = load.free_blocks if load.most_free_blocks is None else load.most_free_blocks
        self._longest: float = spec.tokens_in(most)
        if not spec.kv_groups:  # an encoder needs no KV
            self._kv_tokens = self._longest = math.inf
        self._prefill_tokens = PREFILL_STEPS * spec.max_num_batched_tokens - load.prefill_tokens

    @property
    def is_open(self) -> bool:
        """Whether some request might fit."""
        return min(self.rows, self._kv_tokens, self._prefill_tokens) > 0

    @property
    def is_short(self) -> bool:
        """Whether the replica lacks room for the requests that it already has."""
        return min(self.rows, self._kv_tokens, self._prefill_tokens) < 0

    def holds(self, tokens: int) -> bool:
        """Whether the KV for so many tokens is free. An empty replica holds its whole context."""
        return self._empty or tokens + self._block_size <= min(self._kv_tokens, self._longest)

    def take(self, tokens: int) -> bool:
        """Count in a request of so many tokens, if it fits."""
        if not (self.is_open and self.holds(tokens)):
            return False
        self._empty = False
        self.rows -= 1
        self._kv_tokens -= tokens + self._block_size
        self._prefill_tokens -= tokens
        return True
