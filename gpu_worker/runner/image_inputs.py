"""Images on their way from the encoder cache into the steps that compute their tokens.

The first stage encodes, and a step's embeddings travel down a pipeline with its hidden states.

A piece that could not be encoded reads as NaN. So whatever KV depends on it is NaN too, and a
request that has come to share those blocks fails, where it might have had a wrong answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.image_layout import Overlap, check_spans, overlaps, rope_shift, rope_shifts
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.distributed.group import Receive
from gpu_worker.kernels.forward_batch import ImageTokens, Piece
from gpu_worker.multimodal.encoder_cache import EncoderCache
from gpu_worker.multimodal.pixels import BrokenImage
from gpu_worker.platform.copies import Array, Event, to_device, to_host
from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.plan import Plan
from octavo_core.protocol.request import IMAGE_FAULT

_NOT_FINITE = "has no finite embeddings; in float16 try --dtype bfloat16, or see the worker's log"


class _Read(NamedTuple):
    """An entry computes some tokens of a piece."""

    entry: int
    overlap: Overlap
    piece: Piece


@dataclass(frozen=True, slots=True, eq=False)
class StepImages:
    tokens: ImageTokens
    _reads: Sequence[_Read]
    _broken: Array  # for each embedding; a copy in flight
    _reasons: dict[bytes, str]  # by digest, known only on the first stage

    def errors(self) -> dict[int, str]:
        """By entry, once the step has ended."""
        errors, first = dict[int, str](), 0
        for entry, overlap, _ in self._reads:
            if self._broken[first : (first := first + overlap.length)].any():
                reason = self._reasons.get(overlap.digest, _NOT_FINITE)
                errors.setdefault(entry, f"{IMAGE_FAULT}{overlap.image + 1} {reason}")
        return errors


class ImageInputs:
    def __init__(
        self,
        table: RequestTable,
        config: DecoderConfig,
        deepstack_layers: int,
        dtype: torch.dtype,
        cache: EncoderCache | None,
    ) -> None:
        """Only the first stage has a `cache`."""
        self.cache = cache
        self._table, self._dtype = table, dtype
        self._width = config.hidden_size * (1 + deepstack_layers)
        self._mrope, self._two_way = config.mrope, config.two_way
        self._spans: dict[int, Sequence[ImageSpan]] = {}  # of rows with image tokens yet to come
        self._shifts: dict[int, int] = {}  # that this plan changes: an upload writes a word once

    def apply(self, plan: Plan) -> tuple[Event, Event] | None:
        """Take in a plan's requests, and encode. Returns when that began and ended, if it did."""
        for row in self._table.released_by(plan):
            self._spans.pop(row, None)
        for new in plan.new_requests:
            check_spans(new, self._mrope)
            self._spans[new.row] = new.images
            self._reach(new.row, new.computed)
        if self.cache is None:
            return None
        if plan.number == 0:
            self.cache.clear()
        if not plan.encoder_changes:
            return None
        start = Event(self._table.device)
        for changes in plan.encoder_changes:
            self.cache.apply(changes)
        return start, Event(self._table.device)

    def of_step(self, inputs: StepInputs, receive: Receive | None) -> StepImages | None:
        """None if it computes no image token. Call it for every plan, ahead of the upload."""
        table, reads, offsets = self._table, list[_Read](), None
        entries = np.flatnonzero(np.isin(inputs.rows, list(self._spans))) if self._spans else ()
        for entry in map(int, entries):
            row, token = inputs.rows.item(entry), inputs.first_tokens.item(entry)
            spans, first = self._spans[row], table.min_computed.item(row)  # exact amid a prompt
            end = first + inputs.counts.item(entry)
            if not (own := self._reads_of(inputs, entry, first, end)):
                continue
            reads += own
            self._reach(row, end)
            if self._mrope:  # the device adds the row's shift, as it is after the chunk
                if offsets is None:
                    offsets = np.zeros((inputs.layout.num_tokens, 3), np.int32)
                shifts = rope_shifts(spans, first, end) - self._shifts[row]
                offsets[token : token + len(shifts)] = shifts
        if self._shifts:
            rows, shifts = np.array(list(self._shifts.items()), np.int32).T
            table.put(table.rope_shifts, rows, shifts)
            self._shifts = {}
        if reads and inputs.steps > 1:
            raise ValueError("A plan of several steps computes an image's token")
        return self._gather(reads, offsets, receive) if reads else None

    def _reach(self, row: int, position: int) -> None:
        """The row's next chunk begins there."""
        spans = self._spans[row]
        if self._mrope:
            self._shifts[row] = rope_shift(spans, position)
        if not spans or spans[-1].end <= position:
            del self._spans[row]

    def _reads_of(self, inputs: StepInputs, entry: int, first: int, end: int) -> list[_Read]:
        row, token, reads = inputs.rows.item(entry), inputs.first_tokens.item(entry), []
        request = inputs.layout.request_at(token)
        for overlap in overlaps(self._spans[row], first, end):
            if self._two_way and overlap.length < overlap.piece_length:
                raise ValueError(f"A chunk of row {row} cuts an image that attends both ways")
            at = token + overlap.position - first
            reads.append(
                _Read(entry, overlap, Piece(request, at, overlap.position, overlap.length))
            )
        return reads

    def _gather(
        self, reads: list[_Read], offsets: Array | None, receive: Receive | None
    ) -> StepImages:
        device, pieces = self._table.device, tuple(read.piece for read in reads)
        indices = np.concatenate([each.token + np.arange(each.length) for each in pieces])
        embeddings = torch.empty(len(indices), self._width, dtype=self._dtype, device=device)
        reasons: dict[bytes, str] = {}
        if receive:
            receive(embeddings)
        else:
            parts = torch.split(embeddings, [each.length for each in pieces])
            for read, part in zip(reads, parts, strict=True):
                self._fill(part, read.overlap, reasons)
        placed, *shifts = to_device([indices] if offsets is None else [indices, offsets], device)
        tokens = ImageTokens(placed, embeddings, pieces, *shifts)
        return StepImages(tokens, reads, to_host(~embeddings.isfinite().all(dim=1)), reasons)

    def _fill(self, out: Tensor, overlap: Overlap, reasons: dict[bytes, str]) -> None:
        assert self.cache is not None
        try:
            piece = self.cache.piece(overlap.digest, overlap.piece)
            if len(piece) != overlap.piece_length:
                raise BrokenImage(f"has {len(piece)} embeddings for {overlap.piece_length} tokens")
            out.copy_(piece[overlap.rows])
        except BrokenImage as error:
            reasons[overlap.digest] = str(error)
            out.fill_(torch.nan)
