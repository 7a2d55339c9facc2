"""Low-rank adapters (LoRA; Hu et al., arXiv 2106.09685), many of them in one batch.

An adapter adds B (A x) to a product W x, where A is [rank, inputs] and B is [outputs, rank]. The
whole batch shares W x. For the rest, a step sorts its tokens by adapter once, and each run of them
then *shrinks* through its own A and *expands* through its own B.

An adapter lies in a *slot*, which is one run of bytes: a directory, then the pairs of A and B at
their real ranks. So one copy loads it, and a recorded step serves whatever the slots hold. One
product may give the outputs of several modules, as q, k and v. Each is a *segment* of its outputs,
with its own entry in the directory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens

LINE = 64  # bytes. A pair begins at a multiple of it, and the directory counts in it.


class Pair(NamedTuple):
    a: Tensor  # [rank, inputs] float32
    b: Tensor  # [outputs, rank] float32, already times the adapter's scale


class SlotMemory(NamedTuple):
    """A slot's directory is [entries, 2] int32: a rank, which is 0 for no pair, and a line."""

    data: Tensor  # [slots, bytes] uint8; zeros are an adapter that adds nothing
    dtype: torch.dtype  # the model's
    max_rank: int


@dataclass(frozen=True, slots=True, eq=False)
class Segments:
    """Those of one product. Segment i has the outputs from bounds[i] to bounds[i + 1]."""

    first_entry: int
    inputs: int
    bounds: tuple[int, ...]
    device_bounds: Tensor  # the same, int32

    @staticmethod
    def of(first_entry: int, inputs: int, bounds: Sequence[int], on: torch.device) -> "Segments":
        tensor = torch.tensor(bounds, dtype=torch.int32, device=on)
        return Segments(first_entry, inputs, tuple(bounds), tensor)

    @property
    def widths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.bounds)]


class LoRAOps(Protocol):
    """The part of `Ops` for adapters. In these tensors slots count from 1, and 0 is no adapter."""

    def lora_bytes(self, rank: int, inputs: int, outputs: int, dtype: torch.dtype) -> int:
        """The size of a packed pair."""

    def pack_lora(self, pair: Pair, dtype: torch.dtype) -> Tensor:
        """Its bytes on the host, in the backend's own layout. Any thread may call it."""

    def find_slots(self, row_slots: Tensor, batch: ForwardBatch, out: Tensor) -> None:
        """Fill [tokens] int32 with the slot of each token's row. Padding gets 0."""

    def sort_by_slot(self, token_slots: Tensor, picks: Tensor | None, slots: int) -> SortedTokens:
        """A stable sort of the tokens, or of the rows of a matrix that holds those in `picks`."""

    def add_lora(
        self, out: Tensor, x: Tensor, memory: SlotMemory, segments: Segments, tokens: SortedTokens
    ) -> Tensor:
        """`out` plus each token's own B (A x). It may be `out` itself, changed in place.

        `out` is [tokens, outputs and any padding], and `x` is [tokens, inputs]. For an embedding
        `x` is [tokens] int32, and an id stands for a one-hot row. What has no pair keeps its bits.
        """


def add_lora_reference(
    out: Tensor,
    x: Tensor,
    adapters: Sequence[Sequence[Pair | None]],
    bounds: Sequence[int],
    token_slots: Tensor,
) -> Tensor:
    """The definition of `add_lora`, from each slot's pair for each segment."""
    total = out.to(torch.float32, copy=True)
    for slot, pairs in enumerate(adapters, 1):
        own = token_slots == slot
        for pair, (start, end) in zip(pairs, pairwise(bounds), strict=True):
            if pair:
                low = x[own].float() @ pair.a.T if x.ndim == 2 else pair.a.T[x[own]]
                total[own, start:end] += low @ pair.b.T
    return total.to(out.dtype)


def count_lines(size: int) -> int:
    return -(-size // LINE)


def directory_lines(entries: int) -> int:
    return max(count_lines(entries * 2 * torch.int32.itemsize), 1)


def slot_image(ops: LoRAOps, pairs: Iterable[Pair | None], dtype: torch.dtype) -> Tensor:
    """The bytes that a slot begins with, from the pair of each entry of its directory."""
    packed = [(len(pair.a), ops.pack_lora(pair, dtype)) if pair else (0, None) for pair in pairs]
    directory, end = [], directory_lines(len(packed))
    for rank, data in packed:
        directory += [rank, end]
        end += 0 if data is None else count_lines(len(data))
    image = torch.zeros(end * LINE, dtype=torch.uint8, device="cpu")
    image.view(torch.int32).numpy()[: len(directory)] = directory
    for (_, data), line in zip(packed, directory[1::2], strict=True):
        if data is not None:
            image[line * LINE :][: len(data)] = data
    return image
