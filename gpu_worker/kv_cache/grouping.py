"""Which layers share a block table.

A sliding-window layer can give back blocks that a full-attention layer still needs. So paged layers
are sorted into *cache groups* by their window, and a block holds the tokens of one group only. One
pool of equal blocks serves all groups, so each should hold about as many bytes for a token. With
five windowed layers to each full one there are five windowed groups and a full one, or ten and one
if the windowed layers' heads are twice as large.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo_core.protocol.replica import KVGroupSpec

MAX_GROUPS = 24  # each has a block table for the scheduler to fill
TOLERATED_PADDING = 1.08  # up to this many times the bytes that are needed, fewer groups are better


class PagedLayer(NamedTuple):
    window: int | None
    token_bytes: int  # on the rank that has the most of it
    stage: int = 0


@dataclass(frozen=True, slots=True)
class KVGroups:
    """The same on every rank, since it follows from the whole model's layers."""

    specs: tuple[KVGroupSpec, ...]
    of_layer: Mapping[int, int]


class _Deal(NamedTuple):
    """Layers of one window, dealt out to some groups."""

    groups: int
    token_bytes: int  # of the largest, on any stage
    of_layer: dict[int, int]


def group_layers(layers: Mapping[int, PagedLayer], context: int) -> KVGroups:
    """The fewest groups whose blocks are nearly full, for short requests and for long ones."""
    if not layers:  # a prefix is still found by its blocks
        return KVGroups((KVGroupSpec(),), {})
    by_tokens: dict[int, dict[int, PagedLayer]] = defaultdict(dict)  # by how many they keep
    for index, layer in layers.items():
        by_tokens[min(layer.window or context, context)][index] = layer
    kept = sorted(by_tokens, reverse=True)
    deals = [
        [_deal(by_tokens[tokens], count) for count in range(1, MAX_GROUPS + 1)] for tokens in kept
    ]

    def fitting(size: int) -> list[_Deal]:
        return [next(deal for deal in own if deal.token_bytes <= size) for own in deals]

    def padding(choice: Sequence[_Deal], length: int) -> float:
        needed: Counter[int] = Counter()
        for layer in layers.values():
            needed[layer.stage] += layer.token_bytes * min(layer.window or length, length)
        held = sum(d.groups * min(tokens, length) for d, tokens in zip(choice, kept, strict=True))
        return held * max(deal.token_bytes for deal in choice) / max(needed.values())

    def cost(choice: Sequence[_Deal]) -> tuple[int, float, int]:
        count = sum(deal.groups for deal in choice)
        worst = max(padding(choice, 1), padding(choice, context), TOLERATED_PADDING)
        return max(count, MAX_GROUPS), worst, count

    least = max(own[-1].token_bytes for own in deals)
    sizes = sorted({max(deal.token_bytes, least) for own in deals for deal in own})
    specs: list[KVGroupSpec] = []
    of_layer = {}
    for tokens, deal in zip(kept, min(map(fitting, sizes), key=cost), strict=True):
        of_layer |= {index: len(specs) + group for index, group in deal.of_layer.items()}
        specs += [KVGroupSpec(window=tokens if tokens < context else None)] * deal.groups
    return KVGroups(tuple(specs), of_layer)


def _deal(layers: Mapping[int, PagedLayer], groups: int) -> _Deal:
    """Largest first, each layer joins the group that holds the least on its stage."""
    held: dict[int, list[int]] = defaultdict(lambda: [0] * groups)
    of_layer = {}
    for index, layer in sorted(layers.items(), key=lambda item: -item[1].token_bytes):
        own = held[layer.stage]
        of_layer[index] = group = own.index(min(own))
        own[group] += layer.token_bytes
    return _Deal(groups, max(map(max, held.values())), of_layer)
