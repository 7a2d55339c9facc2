"""Cases for the operations that only an encoder calls."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from gpu_worker.checkpoint.families.encoders import EncoderConfig
from gpu_worker.kernels import reference
from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.ops import Ops
from gpu_worker.selfcheck.case import Case, Inputs

# One token, part of a tile, and several tiles of both queries and keys.
LENGTHS = (1, 29, 2, 270, 16)


def encoder_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    for config in inputs.shapes.of(EncoderConfig):
        for tokens in inputs.token_counts:
            yield from _row_cases(ops, inputs, config, tokens)
        yield _attention_case(ops, inputs, config, "all queries", LENGTHS)
        yield _attention_case(ops, inputs, config, "first queries", (1,) * len(LENGTHS))


def _row_cases(ops: Ops, inputs: Inputs, config: EncoderConfig, tokens: int) -> Iterator[Case]:
    def on_a_copy(operation: Callable[..., Tensor], x: Tensor, *others: object) -> Tensor:
        return operation(x.clone(), *others)

    # Far from a mean of 0 and a variance of 1, so that leaving either alone shows.
    x, residual = inputs.normal(2, tokens, config.hidden_size, std=3) + 2
    weight, bias = inputs.normal(2, config.hidden_size)
    norm = x, residual, weight, bias, config.norm_eps
    name = f"layer norm, {tokens} x {config.hidden_size}"
    yield Case(name, partial(on_a_copy, ops.layer_norm, *norm), reference.layer_norm(*norm))
    gelu = inputs.normal(tokens, config.intermediate_size, std=2), config.approximate_gelu
    name = f"GELU, {tokens} x {config.intermediate_size}"
    yield Case(name, partial(on_a_copy, ops.gelu, *gelu), reference.gelu(*gelu))


def _attention_case(
    ops: Ops, inputs: Inputs, config: EncoderConfig, name: str, query_lengths: tuple[int, ...]
) -> Case:
    def packing(lengths: tuple[int, ...]) -> Packing:
        starts = [0, *accumulate(lengths)]
        return Packing(torch.tensor(starts, dtype=torch.int32, device=inputs.device), lengths)

    queries, keys, values = inputs.normal(sum(LENGTHS), 3, config.heads, config.head_dim).unbind(1)
    rows = packing(query_lengths), packing(LENGTHS)
    arguments = queries[: sum(query_lengths)], keys, values, *rows
    pairs = sum(each * seen for each, seen in zip(query_lengths, LENGTHS, strict=True))
    return Case(
        f"attention, {name} of {len(LENGTHS)} texts",
        partial(ops.encoder_attention, *arguments),
        reference.encoder_attention(*arguments),
        operations=4 * pairs * config.hidden_size,
    )
