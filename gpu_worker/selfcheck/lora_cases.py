"""Cases for adapters: a mixed batch through each of the model's products, and its embedding."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.lora import Pair, Segments, SlotMemory, add_lora_reference, slot_image
from gpu_worker.kernels.ops import Ops
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.shapes import LinearShape

ROW_SLOTS = (3, 0, 1, 3, 4, 0)  # slot 2 is idle, and the last row is the spare one
SLOTS = 4


def lora_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    shapes = inputs.shapes
    if not shapes.lora_rank:
        return
    for shape in shapes.of(LinearShape):
        yield from _product_cases(ops, inputs, shape)
    embedding = LinearShape("embedding", shapes.hidden_size, shapes.vocab_size)
    yield from _product_cases(ops, inputs, embedding, one_hot=True)


def _product_cases(
    ops: Ops, inputs: Inputs, shape: LinearShape, one_hot: bool = False
) -> Iterator[Case]:
    dtype, device, most = inputs.shapes.dtype, inputs.device, inputs.shapes.lora_rank
    cuts = {shape.outputs // 2, shape.outputs * 3 // 4} if shape.normed else set()
    segments = Segments.of(1, shape.inputs, sorted({0, *cuts, shape.outputs}), device)
    # The highest rank, one that fills no tile, and a module that the adapter leaves alone.
    ranks = [most, min(most, 5), 0]
    adapters = [
        [
            _pair(inputs, ranks[(slot + i) % 3], shape, width, one_hot)
            for i, width in enumerate(segments.widths)
        ]
        for slot in range(SLOTS)
    ]
    memory = _load(ops, inputs, adapters)
    row_slots = torch.tensor(ROW_SLOTS, dtype=torch.int32, device=device)

    def add(batch: ForwardBatch, picks: Tensor | None, x: Tensor, out: Tensor) -> Tensor:
        found = torch.full_like(batch.token_ids, SLOTS)
        ops.find_slots(row_slots, batch, found)
        return ops.add_lora(out.clone(), x, memory, segments, ops.sort_by_slot(found, picks, SLOTS))

    for tokens in inputs.token_counts:
        batch, token_slots = _batch(tokens, device)
        # As for the head, which takes only some of a batch's tokens.
        picks = inputs.shuffled(tokens).int() if shape.name == "head" else None
        if one_hot:
            x = inputs.shuffled(max(shape.inputs, tokens))[:tokens].int() % shape.inputs
        else:
            x = inputs.normal(tokens, shape.inputs)
        # Away from zero, or a router's short row might cancel, and rounding look like an error.
        out = 3 + inputs.normal(tokens, shape.outputs, dtype=torch.float32 if shape.wide else dtype)
        run = partial(add, batch, picks, x, out)
        own = token_slots if picks is None else token_slots[picks]
        expected = add_lora_reference(out, x, adapters, segments.bounds, own)
        yield Case(f"{shape.name}, {tokens} x {shape.inputs} x {shape.outputs}", run, expected)


def _pair(inputs: Inputs, rank: int, shape: LinearShape, width: int, one_hot: bool) -> Pair | None:
    """What it adds to an output is about 1."""
    if not rank:
        return None
    a = inputs.normal(rank, shape.inputs, std=1 if one_hot else shape.inputs**-0.5)
    return Pair(a.float(), inputs.normal(width, rank, std=rank**-0.5).float())


def _load(ops: Ops, inputs: Inputs, adapters: Sequence[Sequence[Pair | None]]) -> SlotMemory:
    """Whatever follows an adapter in its slot is NaN."""
    dtype = inputs.shapes.dtype
    images = [
        slot_image(ops, [None, *(p and Pair(p.a.cpu(), p.b.cpu()) for p in pairs)], dtype)
        for pairs in adapters
    ]
    data = torch.full((SLOTS, max(map(len, images))), 255, dtype=torch.uint8, device=inputs.device)
    for slot, image in zip(data, images, strict=True):
        slot[: len(image)] = image
    return SlotMemory(data, dtype, inputs.shapes.lora_rank)


def _batch(tokens: int, device: torch.device) -> tuple[ForwardBatch, Tensor]:
    """Requests of every row, the longest last, then a padding token. And each token's slot."""
    rows = [2, 5, 1, 4, 0, 3]
    end = max(tokens - 1, 1)
    starts = [*(min(start, end) for start in (0, 1, 2, 3, 5, 6)), end]
    slots = [
        ROW_SLOTS[r] for r, (a, b) in zip(rows, pairwise(starts), strict=True) for _ in range(a, b)
    ]

    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    zeros = ints([0] * tokens)
    batch = ForwardBatch(
        token_ids=zeros,
        positions=zeros,
        slot_mapping=zeros.long(),
        query_start_loc=ints(starts),
        seq_lens=ints([1] * len(rows)),
        block_tables=zeros[:, None],
        rows=ints(rows),
        num_decodes=0,
        decode_tokens=0,
        max_decode_len=1,
        prefill_lens=tuple(b - a for a, b in pairwise(starts)),
        max_context=tokens,
    )
    return batch, ints(slots + [0] * (tokens - end))
