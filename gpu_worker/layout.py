"""From a list of rows and counts to the `Batch` that a model computes.

The host knows how many tokens each request brings, so it lays the batch out. It does not know
the tokens or their positions, so the device looks those up in the row tables. Prompt chunks,
decoding tokens and drafts all take this one path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch import Batch
from gpu_worker.rows import Rows
from gpu_worker.transfer import Array


def ragged(lens: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each element's run, and its place in the run."""
    runs = np.repeat(np.arange(len(lens)), lens)
    return runs, (np.arange(len(runs)) - (np.cumsum(lens) - lens)[runs]).astype(np.int32)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Layout:
    """Request i computes lens[i] tokens of row rows[i], from its next input plus offsets[i]."""

    rows: Array
    offsets: Array
    lens: Array
    num_tokens: int  # more than the sum of lens only when padded
    num_decodes: int
    max_decode_len: int
    max_context: int

    @staticmethod
    def of(tables: Rows, rows: Array, offsets: Array, lens: Array, num_decodes: int) -> "Layout":
        return Layout(
            rows=rows,
            offsets=offsets,
            lens=lens,
            num_tokens=int(lens.sum()),
            num_decodes=num_decodes,
            max_decode_len=int(lens[:num_decodes].max(initial=1)),
            max_context=tables.longest(rows, offsets + lens),
        )

    def padded(self, tables: Rows, requests: int, width: int) -> "Layout":
        """The same decoding requests in the fixed shape of a CUDA graph."""
        extra = requests - len(self.rows)
        return replace(
            self,
            rows=_extend(self.rows, tables.spare, extra),
            offsets=_extend(self.offsets, -1, extra),  # so that the context ends at 0
            lens=_extend(self.lens, 1, extra),
            num_tokens=requests * width,
            num_decodes=requests,
            max_decode_len=width,
            max_context=tables.max_len,
        )

    def indices(self, tables: Rows) -> list[Array]:
        """What `build_batch` needs on the device. A padding token has the spare row."""
        requests, places = ragged(self.lens)
        token_rows = np.full(self.num_tokens, tables.spare, np.int64)
        token_rows[: len(requests)] = self.rows[requests]
        token_offsets = np.zeros(self.num_tokens, np.int32)
        token_offsets[: len(requests)] = self.offsets[requests] + places
        token_offsets[token_rows == tables.spare] = 0
        query_starts = np.zeros(len(self.lens) + 1, np.int32)
        np.cumsum(self.lens, out=query_starts[1:])
        ends = (self.offsets + self.lens).astype(np.int32)
        return [token_rows, token_offsets, self.rows.astype(np.int64), ends, query_starts]


def _extend(values: Array, filler: int, count: int) -> Array:
    return np.concatenate([values, np.full(count, filler)])


def build_batch(tables: Rows, layout: Layout, indices: Sequence[Tensor]) -> Batch:
    """Look up tokens, positions and slots. Nothing waits, so a CUDA graph can hold all of it."""
    token_rows, token_offsets, rows, ends, query_starts = indices
    size = tables.block_size
    positions = tables.computed[token_rows] + token_offsets
    slots = tables.block_tables[token_rows, positions // size].long() * size + positions % size
    prefill_lens = tuple(layout.lens[layout.num_decodes :].tolist())
    return Batch(
        token_ids=tables.tokens[token_rows, positions],
        positions=positions,
        slots=torch.where(token_rows == tables.spare, -1, slots),
        query_starts=query_starts,
        context_lens=tables.computed[rows] + ends,
        block_tables=tables.block_tables[rows, : -(-layout.max_context // size)],
        num_decodes=layout.num_decodes,
        decode_tokens=layout.num_tokens - sum(prefill_lens),
        max_decode_len=layout.max_decode_len,
        prefill_lens=prefill_lens,
        max_context=layout.max_context,
    )
