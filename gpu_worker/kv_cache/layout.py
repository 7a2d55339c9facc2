"""Where each of a rank's layers lies: in a block of the pool, or in a request's slot of state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu_worker.distributed.group import Group
from gpu_worker.kv_cache.grouping import PagedLayer, group_layers
from gpu_worker.kv_cache.spec import CacheSpec, PagedCacheSpec, StateCacheSpec
from octavo_core.protocol.replica import KVGroupSpec

ALIGNMENT = 64  # bytes: a cache line
# A model with no paged layer at all has nothing else to size its blocks by.
UNPAGED_SNAPSHOT_BLOCKS = 256


class BlockLayout:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        groups: Sequence[int],
        block_size: int,
        snapshot_blocks: int = 0,
        pieces: Sequence[int] = (),
    ) -> None:
        """`groups` gives each layer's block table, and `pieces` is as for `SplitTables`.

        A slot must fit in `snapshot_blocks` blocks.
        """
        self.pieces = pieces or [1] * (1 + max(groups, default=0))
        self.block_size = block_size
        self.layers: list[tuple[CacheSpec, int, slice]] = []  # with its group and its bytes
        self.slot_bytes = 0
        ends: dict[int, int] = defaultdict(int)
        strides = [ALIGNMENT]
        for spec, group in zip(specs, groups, strict=True):
            span = slice(0)
            if isinstance(spec, PagedCacheSpec):
                start = _round_up(ends[group], ALIGNMENT)
                ends[group] = start + block_size * spec.token_bytes
                span = slice(start, ends[group])
                strides.append(spec.stride_bytes)
            elif isinstance(spec, StateCacheSpec):
                span = slice(self.slot_bytes, self.slot_bytes + spec.nbytes)
                self.slot_bytes = _round_up(span.stop, ALIGNMENT)
            self.layers.append((spec, group, span))
        part = -(-self.slot_bytes // snapshot_blocks) if snapshot_blocks else 0
        needed = max(1, part, *(end * self.pieces[group] for group, end in ends.items()))
        self.block_bytes = _round_up(needed, math.lcm(*strides) * max(self.pieces))
        if snapshot_blocks:  # a slot is copied as whole blocks
            self.slot_bytes = _round_up(self.slot_bytes, self.block_bytes)

    def block_padding(self, span: int = 1) -> list[list[slice]]:
        """For each cache group, the bytes of a block that none of its layers writes."""
        padding = []
        for table, pieces in enumerate(self.pieces):
            used = [
                slice(start + each.start, start + each.stop)
                for start in range(0, self.block_bytes, self.block_bytes // pieces)
                for spec, group, each in self.layers
                if group == table and isinstance(spec, PagedCacheSpec)
            ]
            padding += [_gaps(used, self.block_bytes)] * (span // pieces)
        return padding

    def snapshot_padding(self, snapshot_blocks: int) -> list[slice]:
        used = [each for spec, _, each in self.layers if isinstance(spec, StateCacheSpec)]
        return _gaps(used, snapshot_blocks * self.block_bytes)


class ReplicaLayout(NamedTuple):
    own: BlockLayout  # this rank's; the rest is the same on all
    groups: tuple[KVGroupSpec, ...]
    snapshot_blocks: int  # that hold a copy of one slot; 0 if no layer is recurrent


def agree_on_layout(
    specs: Sequence[CacheSpec],
    indices: Sequence[int],
    ranks: Group,
    block_size: int,
    context: int,
    keep_all: bool = False,
    span: int = 1,
) -> ReplicaLayout:
    """Every rank calls this at once, with its layers. If `keep_all`, no window frees a block."""
    own = {
        index: PagedLayer(None if keep_all else spec.window, spec.token_bytes, ranks.pp_rank)
        for index, spec in zip(indices, specs, strict=True)
        if isinstance(spec, PagedCacheSpec)
    }
    layers: dict[int, PagedLayer] = {}
    for theirs in ranks.gather(own):
        for index, layer in theirs.items():
            if index not in layers or layer.token_bytes > layers[index].token_bytes:
                layers[index] = layer
    groups = group_layers(layers, context, span)
    of_layer = [groups.of_layer.get(index, 0) for index in indices]

    # The rank with the largest blocks limits the pool. The others' may grow to that size for free.
    least = BlockLayout(specs, of_layer, block_size, 0, groups.pieces)
    sizes = ranks.gather((least.slot_bytes, least.block_bytes))
    slot_bytes, block_bytes = map(max, zip(*sizes, strict=True))
    blocks = -(-slot_bytes // block_bytes) if layers else UNPAGED_SNAPSHOT_BLOCKS
    layout = BlockLayout(specs, of_layer, block_size, blocks, groups.pieces)
    return ReplicaLayout(layout, groups.specs, blocks)


def _gaps(used: Sequence[slice], size: int) -> list[slice]:
    starts, stops = [0, *(each.stop for each in used)], [*(each.start for each in used), size]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
