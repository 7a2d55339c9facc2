"""Which layers share a block table.

A sliding-window layer can give back blocks that a full-attention layer still needs. So paged layers
are sorted into *cache groups* by their window, and a block holds the tokens of one group only. One
pool of equal blocks serves all groups, so each should hold about as many bytes for a token. With
five windowed layers to each full one there are five windowed groups and a full one, or ten and one
if the windowed layers' heads are twice as large.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from gpu_worker.checkpoint.config import AttentionConfig, DecoderConfig, ModelConfig
from gpu_worker.kv_cache.tables import SPAN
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
    of_layer: Mapping[int, int]  # its block table, which is its group unless blocks are split
    pieces: tuple[int, ...]  # by table; see `SplitTables`
    padding: float = 1.0  # bytes held over bytes needed, at the worst length


class _Deal(NamedTuple):
    """Layers of one window, dealt out to some tables."""

    tables: int
    token_bytes: int  # of the largest, on any stage
    of_layer: dict[int, int]


def block_span(config: ModelConfig) -> int:
    """How many times --block-size the scheduler's blocks are.

    It goes by the whole model, so that replicas of any layout and context have one identity.
    """
    layers = {
        index: PagedLayer(mixer.window, mixer.kv_heads * mixer.head_dim)
        for index, mixer in enumerate(config.mixers if isinstance(config, DecoderConfig) else ())
        if isinstance(mixer, AttentionConfig) and mixer.kv_source is None
    }
    plain, split = (group_layers(layers, config.max_context, span).padding for span in (1, SPAN))
    return SPAN if split <= TOLERATED_PADDING < plain else 1


def group_layers(layers: Mapping[int, PagedLayer], context: int, span: int = 1) -> KVGroups:
    """The fewest groups whose blocks are nearly full, for short requests and for long ones."""
    if not layers:  # a prefix is still found by its blocks
        return KVGroups((KVGroupSpec(),), {}, (span,))

    def cost(groups: KVGroups) -> tuple[int, float, int]:
        count = len(groups.specs)
        return max(count, MAX_GROUPS), max(groups.padding, TOLERATED_PADDING), count

    options = (_groupings(layers, context, span, pieces) for pieces in sorted({span, 1})[::-1])
    return min(chain.from_iterable(options), key=cost)


def _groupings(
    layers: Mapping[int, PagedLayer], context: int, span: int, windowed_pieces: int
) -> Iterator[KVGroups]:
    """One for each size that a block might have."""
    by_window: dict[int | None, dict[int, PagedLayer]] = defaultdict(dict)
    for index, layer in sorted(layers.items(), key=lambda item: -(item[1].window or context)):
        by_window[layer.window if (layer.window or context) < context else None][index] = layer
    pieces = {window: windowed_pieces if window else span for window in by_window}
    deals = {
        window: [_deal(own, tables) for tables in range(1, MAX_GROUPS + 1)]
        for window, own in by_window.items()
    }
    sizes = [[deal.token_bytes * pieces[window] for deal in own] for window, own in deals.items()]
    for size in sorted({max(size, *map(min, sizes)) for size in chain(*sizes)}):
        specs: list[KVGroupSpec] = []
        by_table: list[int] = []
        of_layer: dict[int, int] = {}
        for window, own in deals.items():
            deal = next(each for each in own if each.token_bytes * pieces[window] <= size)
            of_layer |= {index: len(by_table) + table for index, table in deal.of_layer.items()}
            by_table += [pieces[window]] * deal.tables
            specs += [KVGroupSpec(window=window)] * (deal.tables * span // pieces[window])
        padding = max(_padding(layers, specs, size / span, length) for length in (1, context))
        yield KVGroups(tuple(specs), of_layer, tuple(by_table), padding)


def _padding(
    layers: Mapping[int, PagedLayer], groups: Sequence[KVGroupSpec], token_bytes: float, length: int
) -> float:
    needed: Counter[int] = Counter()
    for layer in layers.values():
        needed[layer.stage] += layer.token_bytes * min(layer.window or length, length)
    held = sum(min(group.window or length, length) for group in groups)
    return held * token_bytes / max(needed.values())


def _deal(layers: Mapping[int, PagedLayer], tables: int) -> _Deal:
    """Largest first, each layer joins the table that holds the least on its stage."""
    held: dict[int, list[int]] = defaultdict(lambda: [0] * tables)
    of_layer = {}
    for index, layer in sorted(layers.items(), key=lambda item: -item[1].token_bytes):
        own = held[layer.stage]
        of_layer[index] = table = own.index(min(own))
        own[table] += layer.token_bytes
    return _Deal(tables, max(map(max, held.values())), of_layer)
