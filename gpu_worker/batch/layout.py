"""From a list of rows and counts to the `ForwardBatch` that a model computes.

The host knows how many tokens each request brings, so it lays the batch out. It does not know
the tokens or their positions, so the device looks those up in the request table. Prompt chunks,
decoding tokens and drafts all take this one path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.platform.copies import Array


def ragged(lens: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each element's run, and its place in the run."""
    runs = np.arange(len(lens)).repeat(lens)
    return runs, (np.arange(len(runs)) - (lens.cumsum() - lens)[runs]).astype(np.int32)


class GraphShape(NamedTuple):
    """The most that one CUDA graph has room for."""

    tokens: int
    decodes: int
    width: int  # tokens of one decoding request
    chunks: int = 0

    def holds(self, layout: "Layout") -> bool:
        return (
            layout.num_tokens <= self.tokens
            and layout.num_decodes <= self.decodes
            and layout.max_decode_len <= self.width
            and len(layout.prefill_lens) <= self.chunks
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Layout:
    """Request i computes lens[i] tokens of row rows[i], from its next input plus offsets[i]."""

    rows: Array
    offsets: Array
    lens: Array
    num_tokens: int  # more than the sum of lens only when padded

    # As in `ForwardBatch`. Once padded they follow from the shape alone, which a graph fixes.
    num_decodes: int
    decode_tokens: int
    max_decode_len: int
    prefill_lens: tuple[int, ...]
    max_context: int
    bounds_only: bool = False

    @staticmethod
    def of(
        request_table: RequestTable, rows: Array, offsets: Array, lens: Array, num_decodes: int
    ) -> "Layout":
        tokens, prefill_lens = int(lens.sum()), tuple(lens[num_decodes:].tolist())
        return Layout(
            rows=rows,
            offsets=offsets,
            lens=lens,
            num_tokens=tokens,
            num_decodes=num_decodes,
            decode_tokens=tokens - sum(prefill_lens),
            max_decode_len=int(lens[:num_decodes].max(initial=1)),
            prefill_lens=prefill_lens,
            max_context=request_table.longest(rows, offsets + lens),
        )

    def padded(self, request_table: RequestTable, shape: GraphShape) -> "Layout":
        """The same requests in a graph's shape. Their tokens stay where they were."""
        split = self.num_decodes

        def fill(values: Array, filler: int) -> Array:
            filled = np.full(shape.decodes + shape.chunks, filler, np.int32)
            filled[:split] = values[:split]
            filled[shape.decodes :][: len(values) - split] = values[split:]
            return filled

        # Ahead of chunks a padding request must be empty. Elsewhere it takes a token, so that
        # attention writes every token's result and needs no zeroed buffer.
        length = 0 if shape.chunks else 1
        return Layout(
            rows=fill(self.rows, request_table.spare),
            offsets=fill(self.offsets, -length),  # so that the context ends at 0
            lens=fill(self.lens, length),
            num_tokens=shape.tokens,
            num_decodes=shape.decodes,
            decode_tokens=min(shape.tokens, shape.decodes * shape.width),
            max_decode_len=shape.width,
            prefill_lens=(shape.tokens, *[0] * shape.chunks)[: shape.chunks],
            max_context=request_table.max_len,
            bounds_only=shape.chunks > 0,
        )

    def indices(self, request_table: RequestTable) -> list[Array]:
        """What `build_batch` needs on the device. A padding token has the spare row."""
        requests, places = ragged(self.lens)
        token_rows = np.full(self.num_tokens, request_table.spare, np.int64)
        token_rows[: len(requests)] = self.rows[requests]
        token_offsets = np.zeros(self.num_tokens, np.int32)
        token_offsets[: len(requests)] = self.offsets[requests] + places
        token_offsets[token_rows == request_table.spare] = 0
        query_start_loc = np.zeros(len(self.lens) + 1, np.int32)
        np.cumsum(self.lens, out=query_start_loc[1:])
        ends = (self.offsets + self.lens).astype(np.int32)
        return [token_rows, token_offsets, self.rows.astype(np.int64), ends, query_start_loc]


def build_batch(table: RequestTable, layout: Layout, indices: Sequence[Tensor]) -> ForwardBatch:
    """Look up tokens, positions and slots. Nothing waits, so a CUDA graph can hold all of it."""
    token_rows, token_offsets, rows, ends, query_start_loc = indices
    size = table.block_size
    positions = table.computed[token_rows] + token_offsets
    # These two have a leading dimension for the cache groups.
    slots = table.block_tables[:, token_rows, positions // size].long() * size + positions % size
    block_tables = table.block_tables[:, rows, : -(-layout.max_context // size)]
    first, *others = zip(
        torch.where(token_rows == table.spare, -1, slots), block_tables, strict=True
    )
    return ForwardBatch(
        token_ids=table.tokens[token_rows, positions],
        positions=positions,
        slot_mapping=first[0],
        query_start_loc=query_start_loc,
        seq_lens=table.computed[rows] + ends,
        block_tables=first[1],
        other_groups=tuple(others),
        num_decodes=layout.num_decodes,
        decode_tokens=layout.decode_tokens,
        max_decode_len=layout.max_decode_len,
        prefill_lens=layout.prefill_lens,
        max_context=layout.max_context,
        bounds_only=layout.bounds_only,
    )
