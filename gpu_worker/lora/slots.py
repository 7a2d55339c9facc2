"""One rank's adapters: the slots on its device, and the way from a folder into one of them.

The scheduler says which adapter goes into which slot, and the request table holds each row's slot.
A slot is filled by one copy, queued behind the steps of earlier plans. So those still see the
adapter that it held before, and the host waits for nothing.
"""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kernels.lora import (
    LINE,
    LoRAOps,
    SlotMemory,
    count_lines,
    directory_lines,
    slot_image,
)
from gpu_worker.kernels.native.memory import advise_huge_pages
from gpu_worker.lora.adapter import Adapter, digest_of
from gpu_worker.lora.peft_weights import Base, Stored, read_pairs
from gpu_worker.lora.targets import Target, segments_of, targets_of
from gpu_worker.platform.device import is_out_of_memory
from gpu_worker.quantization.method import LinearSpec
from octavo_core.errors import StartupError
from octavo_core.runtime.cgroup import available_memory


class AddLoRA(Protocol):
    def __call__(self, out: Tensor, x: Tensor, tokens: SortedTokens | None, /) -> Tensor:
        """A product's `out` for its `x`, plus what each token's adapter makes of `x`."""


class LoRASlots:
    """Layers `adapt` their products as they load. Then `allocate` makes room for all of those."""

    def __init__(
        self, ops: LoRAOps, device: torch.device, dtype: torch.dtype, count: int, max_rank: int
    ) -> None:
        self.count = count
        self.held: dict[str, Adapter] = {}  # by digest: those that a plan may load
        self._ops, self._device, self._dtype, self._max_rank = ops, device, dtype, max_rank
        self._targets: list[Target] = []  # in the order of a slot's directory

    def adapt(self, spec: LinearSpec) -> AddLoRA:
        targets = targets_of(spec)
        segments = segments_of(targets, len(self._targets), self._device)
        self._targets += targets

        def add(out: Tensor, x: Tensor, tokens: SortedTokens | None) -> Tensor:
            return self._ops.add_lora(out, x, self._memory, segments, tokens) if tokens else out

        return add

    def allocate(self, group: Group, most_tokens: int, stored: Stored) -> None:
        """Every rank calls it at once, and learns of the modules on other pipeline stages."""
        shapes = group.gather({target.module: target.shape for target in self._targets})
        self.base = Base(
            modules={module: shape for own in shapes for module, shape in own.items()},
            dtype=self._dtype,
            max_rank=self._max_rank,
            stored=stored,
        )
        lines = directory_lines(len(self._targets))
        for each in self._targets:
            sizes = self._max_rank, len(each.columns), each.outputs
            lines += count_lines(self._ops.lora_bytes(*sizes, self._dtype))
        self._memory = SlotMemory(self._zeros(lines * LINE), self._dtype, self._max_rank)
        self._token_slots = torch.zeros(most_tokens, dtype=torch.int32, device=self._device)

    @property
    def nbytes(self) -> int:
        return self._memory.data.nbytes

    def read(self, folder: Path) -> Adapter:
        """Check a folder's adapter and keep this rank's shard. Any thread may call it at any time.

        It raises an `AdapterError` on every rank or on none.
        """
        pairs = read_pairs(folder, self.base)
        own = (each.shard(pairs.get(each.module)) for each in self._targets)
        image = slot_image(self._ops, own, self._dtype)
        rank = max(len(pair.a) for pair in pairs.values())
        return self.pinned(Adapter(digest=digest_of(pairs), rank=rank, image=image))

    def pinned(self, adapter: Adapter) -> Adapter:
        """In memory from which the device can copy while the host goes on."""
        if self._device.type != "cuda":
            return adapter
        with torch.cuda.device(self._device):
            return replace(adapter, image=adapter.image.pin_memory())

    def load(self, slot: int, digest: str) -> None:
        """The adapter may be dropped at once: PyTorch keeps pinned memory until it is copied."""
        if (adapter := self.held.get(digest)) is None:
            raise ValueError(f"A plan loads the adapter {digest}, which this rank does not hold")
        self._memory.data[slot, : adapter.nbytes].copy_(adapter.image, non_blocking=True)

    def sort_batch(self, row_slots: Tensor, batch: ForwardBatch) -> ForwardBatch:
        """The batch with its tokens sorted by adapter."""
        own = self._token_slots[: len(batch.token_ids)]
        self._ops.find_slots(row_slots, batch, own)
        return replace(batch, adapters=self._ops.sort_by_slot(own, None, self.count))

    def sort_picked(self, tokens: Tensor) -> SortedTokens:
        """The same for those tokens of the last batch whose logits are wanted."""
        return self._ops.sort_by_slot(self._token_slots, tokens, self.count)

    def _zeros(self, size: int) -> Tensor:
        """Written now, so that the KV pool is sized from what is really left."""
        if self._device.type == "cpu" and self.count * size > available_memory():
            raise self._no_room(size)
        try:
            memory = torch.empty(self.count, size, dtype=torch.uint8, device=self._device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise self._no_room(size) from error
        advise_huge_pages(memory)
        return memory.zero_()

    def _no_room(self, size: int) -> StartupError:
        return StartupError(
            f"{self.count} slots for adapters of rank {self._max_rank} take "
            f"{self.count * size / 2**30:.1f} GiB, which {self._device} does not have; lower "
            f"--max-loras or --max-lora-rank."
        )
