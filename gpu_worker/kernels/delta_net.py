"""The gated delta net (GDN): linear attention, whose memory of the past has a fixed size.

Each value head keeps a matrix, its *state*, that maps keys to values. For each token:

    queries, keys, values = silu(a causal convolution over the last few tokens' projections)
    state  = decay * state                       forget
    delta  = beta * (value - state @ key)        what the state gets wrong about this key
    state += outer(delta, key)                   correct it
    output = rms_norm(state @ query) * silu(gate)

Attention forgets a rejected draft by overwriting its slot, but a state cannot be unwound. So the
stored state trails the newest token by up to `lag` tokens, whose keys, deltas and decays wait in a
ring. A step first applies those before its own first position and drops the rest. So a request
that has been computed up to position `end` can go on from any of `end - lag` to `end`, and the
host need not know how many drafts stood.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.kernels.state_cache import StateCache

KEY_EPS = 1e-6  # under the root, as queries and keys are scaled to unit length


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNetShape:
    """One rank's heads. Consecutive value heads share a head of queries and keys."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that the convolution reads, the newest included
    lag: int = 0  # the most drafts that a step may leave to be undone

    @property
    def readers(self) -> int:
        """Value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """What is convolved: the queries, then the keys, then the values."""
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def projections(self) -> list[int]:
        """The widths of a token's inputs: channels, gates, and the logits of betas and steps."""
        return [self.channels, self.outputs, self.value_heads, self.value_heads]

    @property
    def ring(self) -> int:
        """How many tokens' channels a slot keeps for the convolution."""
        return max(self.taps - 1 + self.lag, 1)

    @property
    def slot_parts(self) -> list[tuple[int, ...]]:
        """One slot's part of each tensor of `DeltaNetSlots`. They lie end to end."""
        heads, update = self.value_heads, self.key_dim + self.value_dim + 1
        state = heads, self.value_dim, self.key_dim
        return [state, (self.ring, self.channels), (heads, self.lag, update), (heads,)]

    @property
    def slot_words(self) -> list[int]:
        return [math.prod(part) for part in self.slot_parts]

    @property
    def slot_bytes(self) -> int:
        return torch.float32.itemsize * sum(self.slot_words)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class DeltaNetWeights:
    """All float32. A token's decay is exp(-rate * softplus(its step + step_bias))."""

    shape: DeltaNetShape
    conv: Tensor  # [taps, channels], the oldest token's first
    rates: Tensor  # [value_heads]
    step_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class DeltaNetSlots(NamedTuple):
    """What one layer keeps for each running request. In a ring, position p is at p % its size."""

    state: Tensor  # [slots, value_heads, value_dim, key_dim]; a backend may reorder a head's
    inputs: Tensor  # [slots, ring, channels]: the convolution's
    updates: Tensor  # [slots, value_heads, lag, key_dim + value_dim + 1]: key, delta and decay
    applied: Tensor  # [slots, value_heads] int32: how many tokens the state holds

    @staticmethod
    def of(cache: StateCache, shape: DeltaNetShape) -> "DeltaNetSlots":
        words = shape.slot_words
        parts = cache.memory[:, : sum(words)].split_with_sizes(words, dim=1)
        state, inputs, updates, applied = (
            torch.unflatten(part, 1, sizes)
            for part, sizes in zip(parts, shape.slot_parts, strict=True)
        )
        return DeltaNetSlots(state, inputs, updates, applied.view(torch.int32))
