"""Weights that are stored as float32, bfloat16 or float16."""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.dense_table import DenseTable
from gpu_worker.kernels.moe import ExpertOptions
from gpu_worker.kernels.ops import Experts, Linear, Ops, Table
from gpu_worker.quantization.expert_layout import Stacked, find_stacked
from gpu_worker.quantization.method import ExpertsSpec, LinearSpec, expert_activation


class UnquantizedMethod:
    def load_linear(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Linear:
        weight = self.load_matrix(spec, weights)
        return ops.prepare_linear(weight, read_bias(spec, weights), spec.wide)

    def load_matrix(self, spec: LinearSpec, weights: Weights) -> Tensor:
        return _read_matrix(spec, weights, torch.float32 if spec.float32 else weights.dtype)

    def load_table(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Table:
        name, dtype = f"{spec.name}.weight", weights.dtype
        shape = spec.parts[0].outputs, spec.inputs
        stored = weights.read_floats(name, shape, range(1)).dtype if weights.names else dtype
        # Widening would double it and add nothing.
        table = _read_matrix(spec, weights, min(dtype, stored, key=lambda each: each.itemsize))
        if spec.wide:
            return ops.prepare_table(table, weights.dtype)
        return DenseTable(ops, table, table.dtype)

    def load_experts(self, spec: ExpertsSpec, weights: Weights, ops: Ops) -> Experts:
        gate_up = weights.empty(len(spec.held), 2 * len(spec.columns), spec.hidden_size)
        down = weights.empty(len(spec.held), spec.hidden_size, len(spec.columns))
        if stacked := find_stacked(spec, weights):
            _read_stacked(spec, weights, stacked, gate_up, down)
        else:
            gates, ups = gate_up.chunk(2, dim=1)
            _read_separate(spec, weights, gates, ups, down)
        options = expert_options(spec, weights, adds_bias=spec.columns.start == 0)
        return ops.prepare_experts(gate_up, down, spec.held.start, options)


def read_bias(spec: LinearSpec, weights: Weights) -> Tensor | None:
    biases = [
        weights.read(f"{name}.bias", (outputs,), rows)
        for name, outputs, rows in (spec.parts if spec.bias else ())
    ]
    return torch.cat(biases) if spec.adds_bias else None


def expert_options(spec: ExpertsSpec, weights: Weights, adds_bias: bool) -> ExpertOptions:
    """Where ranks hold slices of an expert and sum their results, only one `adds_bias`."""
    count, inner = spec.moe.count, spec.moe.intermediate_size
    options = ExpertOptions(activation=expert_activation(spec.moe), among=count)
    if not spec.moe.bias or not (stacked := find_stacked(spec, weights)):
        return options
    gate_up = [
        weights.read(f"{stacked.gate_up}_bias", (count, 2 * inner), spec.held, rows)
        for rows in spec.gate_and_up_rows
    ]
    down = weights.read(f"{stacked.down}_bias", (count, spec.hidden_size), spec.held)
    return replace(
        options, gate_up_bias=torch.cat(gate_up, dim=1), down_bias=down if adds_bias else None
    )


def _read_matrix(spec: LinearSpec, weights: Weights, dtype: torch.dtype) -> Tensor:
    sizes = [*(len(part.rows) for part in spec.parts), spec.padding]
    weight = torch.empty(sum(sizes), len(spec.columns), dtype=dtype, device=weights.device)
    *shards, padding = torch.split(weight, sizes)
    padding.zero_()
    for shard, (name, outputs, rows) in zip(shards, spec.parts, strict=True):
        weights.read_into(shard, f"{name}.weight", (outputs, spec.inputs), rows, spec.columns)
    return weight


def _read_separate(
    spec: ExpertsSpec, weights: Weights, gates: Tensor, ups: Tensor, downs: Tensor
) -> None:
    hidden, inner, read = spec.hidden_size, spec.moe.intermediate_size, weights.read_into
    for expert, gate, up, down in zip(spec.held, gates, ups, downs, strict=True):
        names = [f"{spec.name}.experts.{expert}.{matrix}.weight" for matrix in spec.moe.names]
        read(gate, names[0], (inner, hidden), spec.columns)
        read(up, names[1], (inner, hidden), spec.columns)
        read(down, names[2], (hidden, inner), range(hidden), spec.columns)


def _read_stacked(
    spec: ExpertsSpec, weights: Weights, stacked: Stacked, gate_up: Tensor, down: Tensor
) -> None:
    count, hidden, inner = spec.moe.count, spec.hidden_size, spec.moe.intermediate_size

    def read(out: Tensor, name: str, shape: tuple[int, int], rows: range, columns: range) -> None:
        if stacked.transposed:
            weights.read_into(out.mT, name, (count, *shape[::-1]), spec.held, columns, rows)
        else:
            weights.read_into(out, name, (count, *shape), spec.held, rows, columns)

    for out, rows in zip(gate_up.chunk(2, dim=1), spec.gate_and_up_rows, strict=True):
        read(out, stacked.gate_up, (2 * inner, hidden), rows, range(hidden))
    read(down, stacked.down, (hidden, inner), range(hidden), spec.columns)
