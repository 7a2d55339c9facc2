"""Cases for every kernel but the products and attention."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import Ops, SamplingMetadata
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


def sampling_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    """Each marks the chosen tokens in rows of zeros, so that any other token is a large error."""
    # One limit at a time, and so hot that without it almost any token would be drawn.
    settings = {
        "greedy": (0.0, 0, 1.0, 0.0),
        "temperature": (1.3, 0, 1.0, 0.0),
        "top-k": (8.0, 5, 1.0, 0.0),
        "top-p": (8.0, 0, 0.02, 0.0),
        "min-p": (8.0, 0, 1.0, 0.7),
    }
    rows = 32 if inputs.thorough else 3
    logits = inputs.normal(rows, inputs.shapes.vocab_size, std=3, dtype=torch.float32)
    counting = torch.arange(rows, dtype=torch.int32, device=inputs.device)

    def marked(tokens: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, tokens.long()[:, None], 1.0)

    def sample(metadata: SamplingMetadata) -> Tensor:
        return marked(ops.sample(logits, metadata))

    for name, (temperature, top_k, top_p, min_p) in settings.items():
        metadata = SamplingMetadata(
            temperatures=logits.new_full((rows,), temperature),
            top_ks=counting.new_full((rows,), top_k),
            top_ps=logits.new_full((rows,), top_p),
            min_ps=logits.new_full((rows,), min_p),
            seeds=counting.long() * -(2**40 + 1),
            choices=counting,
            positions=counting * 7,
            # As the sampler sets them, since a backend may then take a shorter path.
            any_random=temperature > 0,
            any_truncated=top_k > 0 or top_p < 1 or min_p > 0,
        )
        expected = marked(reference.sample(logits, metadata))
        yield Case(f"{name}, {rows} rows", partial(sample, metadata), expected)
