"""Weights that are stored as float32, bfloat16 or float16."""

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.ops import Experts, Linear, Ops
from gpu_worker.quantization.method import ExpertsSpec, LinearMethod, LinearSpec


class UnquantizedMethod:
    def load_linear(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Linear:
        sizes = [*(len(part.rows) for part in spec.parts), spec.padding]
        weight = weights.empty(sum(sizes), len(spec.columns))
        *shards, padding = torch.split(weight, sizes)
        padding.zero_()
        for shard, (name, outputs, rows) in zip(shards, spec.parts, strict=True):
            weights.read_into(shard, f"{name}.weight", (outputs, spec.inputs), rows, spec.columns)
        biases = [
            weights.read(f"{name}.bias", (outputs,), rows)
            for name, outputs, rows in (spec.parts if spec.bias else ())
        ]
        return ops.prepare_linear(weight, torch.cat(biases) if spec.adds_bias else None, spec.wide)

    def load_experts(self, spec: ExpertsSpec, weights: Weights, ops: Ops) -> Experts:
        gate_up = weights.empty(len(spec.held), 2 * len(spec.columns), spec.hidden_size)
        down = weights.empty(len(spec.held), spec.hidden_size, len(spec.columns))
        gate, up = gate_up.chunk(2, dim=1)
        read = _read_stacked if len(spec.moe.names) == 2 else _read_separate
        read(spec, weights, gate, up, down)
        return ops.prepare_experts(gate_up, down, spec.held.start)


def unquantized(layer: str) -> LinearMethod:
    """The `MethodFor` of a checkpoint that has no quantised layer."""
    return UnquantizedMethod()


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
    spec: ExpertsSpec, weights: Weights, gate: Tensor, up: Tensor, down: Tensor
) -> None:
    hidden, inner, read = spec.hidden_size, spec.moe.intermediate_size, weights.read_into
    count, held, columns = spec.moe.count, spec.held, spec.columns
    gate_up_name, down_name = (f"{spec.name}.{matrix}" for matrix in spec.moe.names)
    shape = (count, 2 * inner, hidden)
    read(gate, gate_up_name, shape, held, columns)
    read(up, gate_up_name, shape, held, range(inner + columns.start, inner + columns.stop))
    read(down, down_name, (count, hidden, inner), held, range(hidden), columns)
