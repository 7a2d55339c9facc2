"""Where the pieces of a prompt's images lie, in tokens and in blocks."""

from collections.abc import Iterator
from typing import NamedTuple

from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Request


class Piece(NamedTuple):
    image: ImageSpan
    number: int  # among those of its image
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def pieces_after(request: Request, position: int) -> Iterator[Piece]:
    """Those that the tokens from `position` on read."""
    for image in request.images:
        for number, (start, length) in enumerate(zip(image.starts, image.lengths, strict=True)):
            if start + length > position:
                yield Piece(image, number, start, start + length)


def inner_depths(request: Request, block_size: int) -> dict[int, int]:
    """The depths that end inside a piece, each with the greatest one before it that does not."""
    inner: dict[int, int] = {}
    for piece in pieces_after(request, 0):
        first = piece.start // block_size
        depths = range(first + 1, -(-piece.end // block_size))
        inner |= dict.fromkeys(depths, inner.get(first, first))
    return inner


def image_misfit(request: Request, spec: ReplicaSpec) -> str:
    """Why a replica could never read these images, if it could not."""
    if not (spec.encoder and spec.model.images):
        return "this replica takes no images"
    largest = max(image.num_embeddings for image in request.images)
    if largest > (most := spec.encoder.cache_tokens):
        return f"the largest image has {largest} tokens; this replica's encoder cache holds {most}"
    longest = max(max(image.lengths) for image in request.images)
    most = spec.max_num_batched_tokens // spec.attention_ranks
    if spec.model.images.bidirectional and longest > most:
        needs = f"{longest} tokens of an image must be read in one step"
        return f"{needs}; this replica's limit is {most} (--max-num-batched-tokens)"
    return ""
