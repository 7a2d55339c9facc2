"""The embeddings of images, on the device. The planner decides what is encoded and what stays.

Every rank of a tensor group has a cache, and only the first has a tower. It sends the others what
it has encoded, so that all have the same numbers and agree on which pieces are broken.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpu_worker.distributed.group import Group
from gpu_worker.multimodal.encoder import ImageEncoder, Outcome
from gpu_worker.multimodal.pixels import BrokenImage
from octavo_core.protocol.images import EncoderChanges


class EncoderCache:
    def __init__(
        self, encoder: ImageEncoder | None, group: Group, empty: Callable[[int], Tensor]
    ) -> None:
        """`empty` makes room for so many embeddings."""
        self._encoder, self._group, self._empty = encoder, group, empty
        self._images: dict[bytes, dict[int, Outcome]] = {}

    @torch.inference_mode()
    def apply(self, changes: EncoderChanges) -> None:
        """The whole tensor group calls it at once. A piece that fails raises when it is read."""
        for digest in changes.released:
            self._images.pop(digest, None)
        outcomes = self._encoder.apply(changes) if self._encoder else []
        if changes.encoded and self._group.tp_size > 1:
            outcomes = self._share(outcomes, len(changes.encoded))
        for piece, outcome in zip(changes.encoded, outcomes, strict=True):
            self._images.setdefault(piece.digest, {})[piece.index] = outcome

    def piece(self, digest: bytes, index: int) -> Tensor:
        """[length, hidden * (1 + deepstack layers)], in the model's dtype."""
        if isinstance(outcome := self._images[digest][index], str):
            raise BrokenImage(outcome)
        return outcome

    def clear(self) -> None:
        self._images.clear()
        if self._encoder:
            self._encoder.clear()

    def _share(self, outcomes: list[Outcome], count: int) -> list[Outcome]:
        own = [0 if isinstance(each, str) else len(each) for each in outcomes] or [0] * count
        lengths = torch.tensor(own, device=self._empty(0).device)
        self._group.broadcast(lengths)
        if not self._encoder:  # only the first rank's reasons are reported
            outcomes = [self._empty(each) if each else "is broken" for each in lengths.tolist()]
        for outcome in outcomes:
            if isinstance(outcome, Tensor):
                self._group.broadcast(outcome)
        return outcomes
