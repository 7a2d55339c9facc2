"""From a list of rows and counts to the `ForwardBatch` that a model computes.

The host knows how many tokens each request brings, so it lays the batch out. It does not know
the tokens or their positions, so the device looks those up in the request table. Prompt chunks,
decoding tokens and drafts all take this one path.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.kernels.forward_batch import ForwardBatch, ImageTokens
from gpu_worker.kernels.step import BatchTensors, Requests, Samples
from gpu_worker.platform.copies import Array


def ragged(lens: Array) -> tuple[Array, Array]:
    """For runs of these lengths laid end to end: each element's run, and its place in the run."""
    runs = np.arange(len(lens)).repeat(lens)
    return runs, (np.arange(len(runs)) - (lens.cumsum() - lens)[runs]).astype(np.int32)


def sample_lines(count: int, **fields: Array | int) -> Array:
    """[the fields of `Samples`, count]. Those not given are 0."""
    lines = np.zeros((len(Samples._fields), count), np.int32)
    for name, values in fields.items():
        lines[Samples._fields.index(name)] = values
    return lines


NO_SAMPLES = sample_lines(0)


class GraphShape(NamedTuple):
    """The most that one CUDA graph has room for."""

    tokens: int
    decodes: int
    width: int  # tokens of one decoding request
    chunks: int = 0
    samples: int = 0

    def holds(self, layout: "Layout") -> bool:
        if layout.envelope:
            return all(most <= room for most, room in zip(layout.envelope, self, strict=True))
        return (
            layout.num_tokens <= self.tokens
            and layout.num_decodes <= self.decodes
            and layout.max_decode_len <= self.width
            and len(layout.prefill_lens) <= self.chunks
            and layout.num_samples <= self.samples
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Layout:
    requests: Array  # [the fields of `Requests`, requests + 1]
    samples: Array  # from `sample_lines`
    num_tokens: int  # more than the requests have only when padded

    # As in `ForwardBatch`. Once padded they follow from the shape alone, which a graph fixes.
    num_decodes: int
    decode_tokens: int
    max_decode_len: int
    prefill_lens: tuple[int, ...]
    prefill_contexts: tuple[int, ...] = ()
    max_context: int
    bounds_only: bool = False
    # Holds the step of every attention rank, so that all take the same graph, or none does.
    envelope: GraphShape | None = None

    @staticmethod
    def of(
        request_table: RequestTable,
        rows: Array,
        lens: Array,
        num_decodes: int,
        *,
        offsets: Array | int = 0,
        drafts: Array | int = 0,
        samples: Array = NO_SAMPLES,
        envelope: GraphShape | None = None,
    ) -> "Layout":
        """Request i computes lens[i] tokens of row rows[i], from its next input plus offsets[i]."""
        requests = np.zeros((4, len(rows) + 1), np.int32)
        requests[0, :-1], requests[1, :-1], requests[2, :-1] = rows, offsets, drafts
        lens.cumsum(out=requests[3, 1:])
        return Layout(
            requests=requests,
            samples=samples,
            num_tokens=requests.item(3, -1),
            num_decodes=num_decodes,
            decode_tokens=requests.item(3, num_decodes),
            max_decode_len=int(lens[:num_decodes].max(initial=1)),
            prefill_lens=tuple(lens[num_decodes:].tolist()),
            max_context=request_table.max_len,
            envelope=envelope,
        )

    @property
    def num_requests(self) -> int:
        return int(self.requests.shape[1]) - 1

    @property
    def num_samples(self) -> int:
        return int(self.samples.shape[1])

    def request_at(self, token: int) -> int:
        return int(self.requests[3].searchsorted(token, side="right")) - 1

    def bounded(self, request_table: RequestTable, growth: int) -> "Layout":
        """With the bounds that an eager step gains by, if contexts grow by no more than this."""
        rows, offsets, _, _ = self.requests[:, :-1]
        ends = request_table.max_computed[rows] + offsets + np.diff(self.requests[3])
        return replace(
            self,
            prefill_contexts=tuple(ends[self.num_decodes :].tolist()),
            max_context=min(int(ends.max()) + growth, request_table.max_len),
        )

    def without_choices(self, request_table: RequestTable) -> "Layout":
        """Its step gives the samples' logits as they are, and writes no token."""
        tokens = self.samples[Samples._fields.index("tokens")]
        return replace(
            self, samples=sample_lines(len(tokens), rows=request_table.spare, tokens=tokens)
        )

    def padded(self, request_table: RequestTable, shape: GraphShape) -> "Layout":
        """The same requests and samples in a graph's shape. Their tokens stay where they were."""
        split = self.num_decodes
        # Ahead of chunks a padding request must be empty. Elsewhere it takes a token, so that
        # attention writes every token's result and needs no zeroed buffer.
        requests = np.zeros((4, shape.decodes + shape.chunks + 1), np.int32)
        requests[0], requests[3] = request_table.spare, self.decode_tokens
        requests[:, :split] = self.requests[:, :split]
        if shape.chunks:
            end = shape.decodes + len(self.prefill_lens)
            requests[:, shape.decodes : end] = self.requests[:, split:-1]
            requests[3, end:] = self.num_tokens
        else:
            requests[3, split:] += np.arange(1 + shape.decodes - split, dtype=np.int32)
        samples = sample_lines(shape.samples, rows=request_table.spare)
        samples[:, : self.num_samples] = self.samples
        return Layout(
            requests=requests,
            samples=samples,
            num_tokens=shape.tokens,
            num_decodes=shape.decodes,
            decode_tokens=min(shape.tokens, shape.decodes * shape.width),
            max_decode_len=shape.width,
            prefill_lens=(shape.tokens, *[0] * shape.chunks)[: shape.chunks],
            max_context=request_table.max_len,
            bounds_only=shape.chunks > 0,
        )

    def upload(self, request_table: RequestTable) -> None:
        request_table.inputs.stage(self.requests, self.samples)
        request_table.inputs.upload()

    def empty_tensors(self, request_table: RequestTable) -> BatchTensors:
        """For `build_batch` to fill."""
        groups, requests = len(request_table.block_tables), self.num_requests
        empty = request_table.computed.new_empty
        return BatchTensors(
            token_ids=empty(self.num_tokens),
            positions=empty(self.num_tokens),
            seq_lens=empty(requests),
            slot_mappings=empty(groups, self.num_tokens, dtype=torch.int64),
            block_tables=empty(groups, requests, -(-self.max_context // request_table.block_size)),
        )

    def batch(
        self, tensors: BatchTensors, requests: Requests, images: ImageTokens | None = None
    ) -> ForwardBatch:
        first, *others = zip(tensors.slot_mappings, tensors.block_tables, strict=True)
        return ForwardBatch(
            token_ids=tensors.token_ids,
            positions=tensors.positions,
            slot_mapping=first[0],
            query_start_loc=requests.query_start_loc,
            rows=requests.rows,
            seq_lens=tensors.seq_lens,
            block_tables=first[1],
            other_groups=tuple(others),
            num_decodes=self.num_decodes,
            decode_tokens=self.decode_tokens,
            max_decode_len=self.max_decode_len,
            prefill_lens=self.prefill_lens,
            prefill_contexts=self.prefill_contexts,
            max_context=self.max_context,
            bounds_only=self.bounds_only,
            most_tokens=self.envelope.tokens if self.envelope else 0,
            images=images,
        )
