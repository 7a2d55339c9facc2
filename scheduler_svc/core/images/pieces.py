"""Where the pieces of a prompt's images lie, in tokens and in blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octavo_core.protocol.images import ImageSpan
from octavo_core.protocol.replica import ModelSpec, ReplicaSpec
from octavo_core.protocol.request import Request
from scheduler_svc.core.request_state import RequestState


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


def mark_inner_depths(choices: Sequence[RequestState], model: ModelSpec) -> None:
    if not (model.images and model.images.bidirectional):
        return
    inner: dict[int, int] = {}
    for piece in pieces_after(choices[0].request, 0):
        first = piece.start // model.block_size
        depths = range(first + 1, -(-piece.end // model.block_size))
        inner |= dict.fromkeys(depths, inner.get(first, first))
    for state in choices:
        state.inner_depths = inner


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
