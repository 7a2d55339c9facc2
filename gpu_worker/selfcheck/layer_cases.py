"""Cases for the embedding, the norms and the activations."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import Ops
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.shapes import GateShape, NormShape, RopeShape


def embedding_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    if not (hidden := inputs.shapes.hidden_size):
        return
    table, addend = inputs.normal(20, hidden), inputs.normal(29, hidden)

    def embed(ids: Tensor, first: int | None) -> Tensor:
        return ops.add(ops.scale(ops.embed(table, ids, first), 1.5), addend)

    ids = inputs.shuffled(29).int()
    for name, own, first in (("a whole table", ids % 20, None), ("a shard", ids, 4)):
        expected = reference.embed(table, own, first) * 1.5 + addend
        yield Case(name, partial(embed, own, first), expected)


def norm_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    def norm(x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        return torch.cat(ops.rms_norm(x, weight, 1e-5, residual))

    for shape, tokens in product(inputs.shapes.of(NormShape), inputs.token_counts):
        x, addend = inputs.normal(2, tokens, shape.runs * shape.width)
        weight = inputs.norm_weight(shape.width, shape.wide)
        size = f"{tokens * shape.runs} x {shape.width}"
        for name, residual in ((size, None), (f"{size}, with a residual", addend)):
            expected = torch.cat(reference.rms_norm(x, weight, 1e-5, residual))
            yield Case(name, partial(norm, x, weight, residual), expected)
    for rope in inputs.shapes.of(RopeShape):
        if rope.norm == "projection":
            heads, kv_heads, dim = rope.heads
            sums = (inputs.normal(29, rope.stride), (heads * dim, kv_heads * dim), (0.5, 3.0))
            name = f"sums of squares, 29 x {rope.stride}"
            yield Case(name, partial(ops.sum_squares, *sums), reference.sum_squares(*sums))


def activation_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    for shape, tokens in product(inputs.shapes.of(GateShape), inputs.token_counts):
        gate, x = inputs.normal(tokens, 2 * shape.width, std=2).chunk(2, dim=1)
        arguments = (gate[:, :1] if shape.single else gate, x, shape.activation)
        name = f"{shape.activation}, {tokens} x {shape.width}"
        yield Case(name, partial(ops.act_and_mul, *arguments), reference.act_and_mul(*arguments))
    if cap := inputs.shapes.logit_softcap:
        width = -(-inputs.shapes.vocab_size // inputs.shapes.group.tp_size)
        logits = inputs.normal(3, width, std=cap, dtype=torch.float32)
        expected = reference.soft_cap(logits, cap)
        yield Case("the logits' cap", lambda: ops.soft_cap(logits.clone(), cap), expected)
