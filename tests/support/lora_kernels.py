"""Random adapters in slots, for tests of the LoRA kernels."""

from itertools import accumulate

import torch

from gpu_worker.kernels.lora import Pair, Segments, SlotMemory, add_lora_reference, slot_image

FIRST_ENTRY = 2


class Slots:
    """`ranks` has a row for each slot, with a rank for each of `widths`. Spare bytes are NaN."""

    def __init__(self, ops, ranks, inputs, widths, dtype, device="cpu"):
        def pair(rank, width):
            a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(width, rank) / rank**0.5
            return Pair(a.to(dtype).float(), b.to(dtype).float())

        self.ops, self.device = ops, device
        self.pairs = [
            [pair(rank, width) if rank else None for rank, width in zip(own, widths, strict=True)]
            for own in ranks
        ]
        images = [slot_image(ops, [None] * FIRST_ENTRY + own, dtype) for own in self.pairs]
        data = torch.full((len(ranks), max(map(len, images))), 255, dtype=torch.uint8)
        for slot, image in zip(data, images, strict=True):
            slot[: len(image)] = image
        self.memory = SlotMemory(data.to(device), dtype, max(map(max, ranks)))
        bounds = list(accumulate(widths, initial=0))
        self.segments = Segments.of(FIRST_ENTRY, inputs, bounds, torch.device(device))

    def add(self, out, x, token_slots):
        token_slots = token_slots.to(self.device, torch.int32, copy=True)
        tokens = self.ops.sort_by_slot(token_slots, None, len(self.pairs))
        out, x = out.to(self.device, copy=True), x.to(self.device)
        return self.ops.add_lora(out, x, self.memory, self.segments, tokens).cpu()

    def expected(self, out, x, token_slots):
        return add_lora_reference(out, x, self.pairs, self.segments.bounds, token_slots)


def assert_adds_adapters(slots, out, x, token_slots):
    """Native pairs are 16-bit integers, which is coarser than float32 and finer than the rest."""
    tolerance = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 6e-2}[slots.memory.dtype]
    actual, expected = slots.add(out, x, token_slots), slots.expected(out, x, token_slots)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert not torch.allclose(expected, out, rtol=tolerance, atol=tolerance)
    assert torch.equal(actual[token_slots == 0], out[token_slots == 0])
    return actual
