"""An image as the vision tower takes it. This module imports neither Pillow nor transformers."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from octavo_core.protocol.images import Expansion

# A tower's arguments for one piece. Those of several are joined along the first dimension.
Piece = Mapping[str, Tensor]


class BrokenImage(Exception):
    """Fails only the requests with that image. The message goes on from the image's name."""


class TextOnly(Exception):
    """A vision model is served without images. The message says why, as a clause."""


@dataclass(frozen=True, slots=True)
class Pixels:
    expansion: Expansion
    pieces: tuple[Piece, ...]  # in host memory

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for piece in self.pieces for tensor in piece.values())
