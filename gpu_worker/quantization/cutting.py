"""Cuts and joins quantised matrices without changing a weight.

Rows are easy, since every output has its own scales. Columns are not: a rank's shard may begin
inside a group. It then keeps the whole group, and gives the columns that are not its own no input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpu_worker.kernels.quantized import BY_ROW, SUPER_BLOCK, Form, Part, QuantizedMatrix

_BY_GROUP = ("scales", "zeros", "offsets")
_BY_SUPER_BLOCK = ("super_scales", "super_offsets")
NARROWEST_GROUP = 32  # into which a wider one is cut


def take_rows(matrix: QuantizedMatrix, rows: Tensor | slice) -> QuantizedMatrix:
    return matrix.map_rows(lambda tensor: tensor[rows])


def zero_rows(matrix: QuantizedMatrix, rows: Tensor | slice) -> QuantizedMatrix:
    """A copy in which these outputs' weights are all zero."""

    def zeroed(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        tensor[rows] = 0
        return tensor

    return matrix.map_rows(zeroed, ("scales", "offsets"))


def pad_rows(matrix: QuantizedMatrix, count: int) -> QuantizedMatrix:
    if not count:
        return matrix
    return matrix.map_rows(lambda t: torch.cat([t, t.new_zeros(count, *t.shape[1:])]))


def join(parts: Sequence[Part]) -> list[Part]:
    """Neighbours that are stored alike become one part."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [_stacked(run) for run in runs]


def whole_groups(form: Form, columns: range, total: int) -> range:
    """The shortest run that holds `columns`, and begins where the form can be cut."""
    if not form.group:
        return columns
    unit = SUPER_BLOCK if form.super_blocks else form.group
    stop = -(-columns.stop // form.group) * form.group
    return range(columns.start // unit * unit, min(stop, total))


def take_groups(matrix: QuantizedMatrix, columns: range) -> QuantizedMatrix:
    """These `whole_groups` of stored columns, as the inputs of a matrix of their own."""

    def cut(matrix: QuantizedMatrix, fields: tuple[str, ...], unit: int) -> QuantizedMatrix:
        span = slice(columns.start // unit, -(-columns.stop // unit))
        return matrix.map_rows(lambda tensor: tensor[:, span], fields)

    matrix = cut(replace(matrix, order=None), ("codes",), 1)
    if not matrix.form.group:
        return matrix
    return cut(cut(matrix, _BY_GROUP, matrix.form.group), _BY_SUPER_BLOCK, SUPER_BLOCK)


def take_inputs(matrix: QuantizedMatrix, inputs: range) -> QuantizedMatrix:
    """The shard that multiplies these inputs, which it numbers from 0."""
    if len(inputs) == matrix.columns:
        return matrix
    if matrix.order is not None:
        return _take_scattered(matrix, matrix.order - inputs.start, len(inputs))
    columns = whole_groups(matrix.form, inputs, matrix.columns)
    shard = take_groups(matrix, columns)
    if columns == inputs:
        return shard
    order = torch.arange(len(columns), dtype=torch.int32, device=shard.codes.device)
    order -= inputs.start - columns.start
    return replace(shard, order=order.masked_fill_((order < 0) | (order >= len(inputs)), -1))


def _take_scattered(matrix: QuantizedMatrix, order: Tensor, inputs: int) -> QuantizedMatrix:
    """Under GPTQ's activation order a shard has some columns of every group.

    Those of one group are gathered into narrow groups, which repeat its scale.
    """
    form = matrix.form
    [own] = torch.where((order >= 0) & (order < inputs))
    if not form.group:
        return replace(matrix, codes=matrix.codes[:, own], order=order[own])
    narrow, groups = min(form.group, NARROWEST_GROUP), own // form.group
    counts = groups.bincount()
    pieces = -(-counts // narrow)
    # A column moves to its group's first piece, and after those of its group that come before it.
    shifts = (pieces.cumsum(0) - pieces) * narrow - (counts.cumsum(0) - counts)
    places = torch.arange(inputs, device=own.device) + shifts[groups]
    sources = own.new_zeros(int(pieces.sum()) * narrow).index_put_((places,), own)
    repeated = torch.repeat_interleave(pieces)
    return replace(
        matrix.map_rows(lambda tensor: tensor[:, repeated], _BY_GROUP),
        form=replace(form, group=narrow),
        codes=matrix.codes[:, sources],
        order=order.new_full(sources.shape, -1).index_put_((places,), order[own]),
    )


def _alike(a: Part, b: Part) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return type(a) is type(b)
    if a.order is None or b.order is None:
        return a.form == b.form and a.order is b.order
    return a.form == b.form and torch.equal(a.order, b.order)


def _stacked(run: list[Part]) -> Part:
    first = run[0]
    if len(run) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([part for part in run if isinstance(part, Tensor)])
    fields = [name for name in BY_ROW if getattr(first, name) is not None]
    joined: dict[str, Any] = {name: torch.cat([getattr(p, name) for p in run]) for name in fields}
    return replace(first, **joined)
