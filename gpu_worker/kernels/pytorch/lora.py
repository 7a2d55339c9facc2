"""`LoRAOps` in PyTorch. It reads counts back from the device, so it cannot be captured."""

from itertools import pairwise

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kernels.lora import LINE, Pair, Segments, SlotMemory


class PlainPairs:
    """A, then the transpose of B, in the model's dtype. Triton's kernels read this layout too."""

    def lora_bytes(self, rank: int, inputs: int, outputs: int, dtype: torch.dtype) -> int:
        return rank * (inputs + outputs) * dtype.itemsize

    def pack_lora(self, pair: Pair, dtype: torch.dtype) -> Tensor:
        return torch.cat([pair.a.flatten(), pair.b.T.flatten()]).to(dtype).view(torch.uint8)


class TorchLoRAOps(PlainPairs):
    def find_slots(self, row_slots: Tensor, batch: ForwardBatch, out: Tensor) -> None:
        assert batch.rows is not None
        slots = row_slots[batch.rows].repeat_interleave(batch.query_start_loc.diff())
        out[: len(slots)], out[len(slots) :] = slots, 0

    def sort_by_slot(self, token_slots: Tensor, picks: Tensor | None, slots: int) -> SortedTokens:
        own = token_slots if picks is None else token_slots[picks]
        ends = own.bincount(minlength=slots + 1).cumsum(0)
        # Tokens with no adapter go last, where nothing reads them.
        order = torch.where(own > 0, own, slots + 1).argsort(stable=True)
        return SortedTokens(order.int(), (ends - ends[0]).int())

    def add_lora(
        self, out: Tensor, x: Tensor, memory: SlotMemory, segments: Segments, tokens: SortedTokens
    ) -> Tensor:
        entries = slice(2 * segments.first_entry, 2 * (segments.first_entry + len(segments.widths)))
        for slot, (first, last) in zip(memory.data, pairwise(tokens.starts.tolist()), strict=True):
            if first == last:
                continue
            own, directory = tokens.order[first:last], slot.view(torch.int32)[entries].view(-1, 2)
            for (rank, line), (start, end) in zip(
                directory.tolist(), pairwise(segments.bounds), strict=True
            ):
                if rank:
                    a, b = _unpack(slot[line * LINE :].view(memory.dtype), rank, segments.inputs)
                    low = x[own].to(a.dtype) @ a.T if x.ndim == 2 else a.T[x[own]]
                    out[own, start:end] += low @ b[: rank * (end - start)].view(rank, -1)
        return out


def _unpack(elements: Tensor, rank: int, inputs: int) -> tuple[Tensor, Tensor]:
    return elements[: rank * inputs].view(rank, inputs), elements[rank * inputs :]
