"""`LoRAOps` on a CPU. `csrc/lora.c` describes the layout, and why weights are 16-bit integers."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kernels.lora import LINE, Pair, Segments, SlotMemory, count_lines
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import as_rows

VECTORS = 4  # as in lora.c
LARGEST = 2**15 - 1


class NativeLoRAOps:
    launcher: Launcher

    def lora_bytes(self, rank: int, inputs: int, outputs: int, dtype: torch.dtype) -> int:
        ranks, inputs, outputs = self._padded(rank, inputs, outputs)
        return count_lines(4 * ranks) * LINE + 2 * (ranks * inputs + rank * outputs)

    def pack_lora(self, pair: Pair, dtype: torch.dtype) -> Tensor:
        lanes, rank = self._lanes, len(pair.a)
        ranks, inputs, outputs = self._padded(rank, pair.a.shape[1], len(pair.b))
        (a, a_steps), (b, b_steps) = (
            _rounded(pair.a, ranks, inputs),
            _rounded(pair.b.T, rank, outputs),
        )
        scales = F.pad(a_steps * b_steps, (0, count_lines(4 * ranks) * LINE // 4 - rank))
        a = a.view(ranks // VECTORS, VECTORS, -1, lanes).transpose(1, 2)
        b = b.view(rank, -1, VECTORS * lanes).transpose(0, 1)
        return torch.cat([part.flatten().view(torch.uint8) for part in (scales, a, b)])

    def find_slots(self, row_slots: Tensor, batch: ForwardBatch, out: Tensor) -> None:
        self.launcher.launch(
            "find_slots",
            len(out),
            row_slots=row_slots,
            requests=len(batch.seq_lens),
            rows=batch.rows,
            query_start_loc=batch.query_start_loc,
            out=out,
        )

    def sort_by_slot(self, token_slots: Tensor, picks: Tensor | None, slots: int) -> SortedTokens:
        count = len(token_slots if picks is None else picks)
        order, starts = (self.launcher.empty(1, n, torch.int32)[0] for n in (count, slots + 1))
        self.launcher.launch(
            "sort_by_slot",
            count,
            token_slots=token_slots,
            picks=picks,
            tokens={"slots": slots, "order": order, "starts": starts},
        )
        return SortedTokens(order, starts)

    def add_lora(
        self, out: Tensor, x: Tensor, memory: SlotMemory, segments: Segments, tokens: SortedTokens
    ) -> Tensor:
        out = as_rows(out)
        self.launcher.launch(
            "add_lora",
            len(out),
            x=as_rows(x) if x.ndim == 2 else None,
            ids=None if x.ndim == 2 else x,
            inputs=segments.inputs,
            memory=memory.data,
            slot_bytes=memory.data.stride(0),
            first_entry=segments.first_entry,
            segments=len(segments.widths),
            bounds=segments.device_bounds,
            tokens={"slots": len(memory.data), **tokens._asdict()},
            out=out,
        )
        return out

    @cached_property
    def _lanes(self) -> int:
        """First asked as slots are sized, so no thread that packs a pair ever launches."""
        lanes = torch.zeros(1, dtype=torch.int32)
        self.launcher.launch("count_lanes", 1, lanes=lanes)
        return int(lanes)

    def _padded(self, rank: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        lanes = self._lanes
        return (
            rank + -rank % VECTORS,
            inputs + -inputs % lanes,
            outputs + -outputs % (VECTORS * lanes),
        )


def _rounded(matrix: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """As 16-bit integers, padded with zeros, and what 1 stands for in each row."""
    steps = (matrix.abs().amax(dim=1) / LARGEST).clamp_(min=torch.finfo(torch.float32).tiny)
    whole = torch.zeros(rows, columns, dtype=torch.int16, device="cpu")
    whole[: len(matrix), : matrix.shape[1]] = (matrix / steps[:, None]).round_()
    return whole, steps
