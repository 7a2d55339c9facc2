"""Where the pieces of a prompt's images lie in a step, and what they do to rope's positions.

Under M-RoPE an image's tokens all have the time at which it begins, and their row and column
counted from there. Text goes on after the longer side, so every image shifts the rest back.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpu_worker.platform.copies import Array
from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.plan import NewRequest


class Overlap(NamedTuple):
    """The part of a piece that a chunk computes."""

    image: int  # its place among those of the prompt
    digest: bytes
    piece: int  # its place among those of the image
    position: int  # in the prompt, of the first token that they share
    rows: slice  # of the piece's embeddings
    piece_length: int

    @property
    def length(self) -> int:
        return int(self.rows.stop - self.rows.start)


def overlaps(spans: Sequence[ImageSpan], first: int, end: int) -> Iterator[Overlap]:
    for image, span in enumerate(spans):
        for index, (start, length) in enumerate(zip(span.starts, span.lengths, strict=True)):
            rows = slice(max(first - start, 0), min(end - start, length))
            if rows.start < rows.stop:
                yield Overlap(image, span.digest, index, start + rows.start, rows, length)


def rope_shift(spans: Sequence[ImageSpan], position: int) -> int:
    """What M-RoPE adds to the position of a text token there. It is never above 0."""
    return sum(max(span.grid) - span.lengths[0] for span in spans if span.end <= position)


def rope_shifts(spans: Sequence[ImageSpan], first: int, end: int) -> Array:
    """[end - first, 3]: the same for each token of a chunk, as time, row and column."""
    shifts = np.full((end - first, 3), rope_shift(spans, first), np.int32)
    for overlap in overlaps(spans, first, end):
        span, at = spans[overlap.image], overlap.position - first
        tokens = np.arange(overlap.rows.start, overlap.rows.stop)
        places = np.stack([0 * tokens, *np.divmod(tokens, span.grid[1])], axis=1)
        shifts[at : at + len(tokens)] += places - tokens[:, None]
        shifts[at + len(tokens) :] = rope_shift(spans, span.end)
    return shifts


def check_spans(request: NewRequest, mrope: bool) -> None:
    """Kernels make addresses of what follows from them, unchecked."""
    end = 0
    for span in request.images:
        if not span.starts or len(span.starts) != len(span.lengths):
            raise ValueError(f"An image of row {request.row} needs a length for each start")
        for start, length in zip(span.starts, span.lengths, strict=True):
            if start < end or length < 1 or (end := start + length) > request.prompt_len:
                raise ValueError(f"The images of row {request.row} overlap or leave its prompt")
        grid = span.grid
        if mrope and (len(grid) != 2 or min(grid) < 1 or span.lengths != (grid[0] * grid[1],)):
            raise ValueError(f"An image of row {request.row} does not fill its grid of {grid}")
