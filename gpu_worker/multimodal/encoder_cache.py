"""The embeddings of images, on the device. The planner decides what is encoded and what stays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gpu_worker.multimodal.pixels import BrokenImage, Piece, Pixels
from octavo_core.protocol.images import EncoderChanges, ImageFile, ImagePiece

# Takes pieces and their lengths. Gives the embeddings of each, or why it has none.
Encode = Callable[[Sequence[Piece], Sequence[int]], Sequence[Tensor | str]]


@dataclass(slots=True)
class _Image:
    file: ImageFile
    pixels: Pixels | None = None  # held between the steps that encode its pieces
    encoded: dict[int, Tensor | str] = field(default_factory=dict)


class EncoderCache:
    def __init__(self, pixels_of: Callable[[ImageFile], Pixels], encode: Encode) -> None:
        self._pixels_of = pixels_of
        self._encode = encode
        self._images: dict[bytes, _Image] = {}

    def apply(self, changes: EncoderChanges) -> None:
        """The pieces are encoded together. One that fails raises only when it is read."""
        for digest in changes.released:
            del self._images[digest]
        for file in changes.added:
            self._images[file.digest] = _Image(file)
        found = {each: piece for each in changes.encoded if (piece := self._find(each))}
        if found:
            pieces, lengths = zip(*found.values(), strict=True)
            for each, outcome in zip(found, self._encode(pieces, lengths), strict=True):
                self._images[each.digest].encoded[each.index] = outcome

    def _find(self, wanted: ImagePiece) -> tuple[Piece, int] | None:
        image = self._images[wanted.digest]
        try:
            pixels = image.pixels or self._pixels_of(image.file)
        except BrokenImage as error:
            image.encoded[wanted.index] = str(error)
            return None
        image.pixels = pixels if wanted.index + 1 < len(pixels.pieces) else None
        return pixels.pieces[wanted.index], pixels.expansion.lengths[wanted.index]

    def piece(self, digest: bytes, index: int) -> Tensor:
        """[length, hidden * (1 + deepstack layers)], in the model's dtype."""
        outcome = self._images[digest].encoded[index]
        if isinstance(outcome, str):
            raise BrokenImage(outcome)
        return outcome

    def clear(self) -> None:
        self._images.clear()
