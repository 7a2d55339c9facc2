"""What each layer keeps of past tokens, and which layers share a block table.

A sliding-window layer can give back blocks that a full-attention layer still needs. So layers are
sorted into *cache groups* by their window, and a block holds the tokens of one group only. Groups
have about the same number of layers, so that one pool of equal blocks serves them all: with five
windowed layers to each full one, there are five windowed groups and a full one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from octavo_core.protocol.replica import KVGroupSpec

MAX_GROUPS = 8  # each has a block table for the scheduler to fill


@dataclass(frozen=True, slots=True)
class KVCacheSpec:
    """One attention layer's cache on this rank."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None

    def block_elements(self, block_size: int) -> int:
        return 2 * self.kv_heads * block_size * self.head_dim


@dataclass(frozen=True, slots=True)
class KVGroups:
    """The same on every rank, since it follows from the windows of the whole model's layers."""

    specs: tuple[KVGroupSpec, ...]
    of_layer: tuple[int, ...]


def group_layers(windows: Sequence[int | None], context: int) -> KVGroups:
    """The grouping in which a request of `context` tokens takes the least memory."""
    kept = [min(window or context, context) for window in windows]  # tokens, by layer
    counts = Counter(kept)

    def groups_of(size: int) -> dict[int, int]:
        return {tokens: -(-counts[tokens] // size) for tokens in sorted(counts, reverse=True)}

    def cost(size: int) -> tuple[bool, int, int]:
        groups = groups_of(size)
        total = sum(groups.values())
        return total > MAX_GROUPS, size * sum(t * n for t, n in groups.items()), total

    groups = groups_of(min(range(1, len(kept) + 1), key=cost))
    by_group = [tokens for tokens, count in groups.items() for _ in range(count)]
    # Dealt out in turn, so that every pipeline stage has about as many layers in each group.
    of_layer = [
        by_group.index(tokens) + kept[:layer].count(tokens) % groups[tokens]
        for layer, tokens in enumerate(kept)
    ]
    specs = [KVGroupSpec(window=tokens if tokens < context else None) for tokens in by_group]
    return KVGroups(tuple(specs), tuple(of_layer))
