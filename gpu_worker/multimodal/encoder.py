"""Runs the vision tower on the pieces that a plan names."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gpu_worker.multimodal.pixels import BrokenImage, Piece, Pixels
from gpu_worker.platform.device import is_cuda_fault, is_out_of_memory
from octavo_core.protocol.images import EncoderChanges, ImageFile, ImagePiece

logger = logging.getLogger(__name__)

Outcome = Tensor | str  # a piece's embeddings, or why it has none
_Job = tuple[Piece, int]  # with its length


@dataclass(slots=True)
class _Unfinished:
    file: ImageFile
    pixels: Pixels | None = None  # held between the steps that encode its pieces
    done: set[int] = field(default_factory=set)


class ImageEncoder:
    """It holds an image's file only while some piece of it is yet to be encoded."""

    def __init__(
        self, pixels_of: Callable[[ImageFile], Pixels], tower: Callable[[Sequence[Piece]], Tensor]
    ) -> None:
        self._pixels_of, self._tower = pixels_of, tower
        self._images: dict[bytes, _Unfinished | str] = {}  # or why it has no pixels

    def apply(self, changes: EncoderChanges) -> list[Outcome]:
        """An outcome for each of `changes.encoded`."""
        for digest in changes.released:
            self._images.pop(digest, None)
        self._images.update((file.digest, _Unfinished(file)) for file in changes.added)
        found = [self._take(wanted) for wanted in changes.encoded]
        jobs = [each for each in found if not isinstance(each, str)]
        outcomes = iter(self._encode(jobs) if jobs else ())
        return [each if isinstance(each, str) else next(outcomes) for each in found]

    def clear(self) -> None:
        self._images.clear()

    def _take(self, wanted: ImagePiece) -> _Job | str:
        if isinstance(image := self._images[wanted.digest], str):
            return image
        try:
            pixels = image.pixels or self._pixels_of(image.file)
        except BrokenImage as error:
            self._images[wanted.digest] = str(error)
            return str(error)
        if wanted.index >= len(pixels.pieces):
            return "has fewer pieces than its prompt has room for"
        image.pixels = pixels if wanted.index + 1 < len(pixels.pieces) else None
        image.done.add(wanted.index)
        if len(image.done) == len(pixels.pieces):
            del self._images[wanted.digest]
        return pixels.pieces[wanted.index], pixels.expansion.lengths[wanted.index]

    def _encode(self, jobs: Sequence[_Job]) -> list[Outcome]:
        """All together, or if that fails each alone, so that none fails another."""
        pieces, lengths = zip(*jobs, strict=True)
        try:
            # Copies, so that releasing an image frees its memory.
            return [each.clone() for each in self._tower(pieces).split_with_sizes(lengths)]
        except Exception as error:
            if is_cuda_fault(error):
                raise
            if len(jobs) == 1:
                return [_explain(error)]
        return [outcome for job in jobs for outcome in self._encode([job])]


def _explain(error: Exception) -> str:
    logger.error("The vision tower failed.", exc_info=error)
    if is_out_of_memory(error):
        return (
            "is too large for the memory that the vision tower has; scale it down, or have "
            "--mm-processor-kwargs do so"
        )
    return f"could not be encoded ({type(error).__name__})"
