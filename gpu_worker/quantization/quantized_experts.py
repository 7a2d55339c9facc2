"""Reads a rank's shard of a layer's quantised experts, one expert at a time.

An expert's inner units may stand in any order, as long as its three matrices agree. So a shard is
cut from `down` as that is stored, in whole groups, and `gate` and `up` give the rows that match.
A unit that belongs to another rank gets a gate of zero, which silences it.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.ops import Experts, Ops
from gpu_worker.kernels.quantized import QuantizedMatrix
from gpu_worker.quantization.cutting import join, take_groups, take_rows, whole_groups, zero_rows
from gpu_worker.quantization.expert_layout import stored_matrices
from gpu_worker.quantization.format import Format, StoredMatrix
from gpu_worker.quantization.method import ExpertsSpec
from gpu_worker.quantization.unquantized import expert_options
from octavo_core.errors import StartupError


def load_quantized_experts(
    format: Format, spec: ExpertsSpec, weights: Weights, ops: Ops
) -> Experts | None:
    """None if they are stored as floats."""
    if not (first := format.read(stored_matrices(spec, weights, spec.held.start)[2], weights)):
        return None
    kept = replace(spec, columns=whole_groups(first.form, spec.columns, spec.moe.intermediate_size))
    units = torch.arange(kept.columns.start, kept.columns.stop, device=weights.device)
    [foreign] = torch.where((units < spec.columns.start) | (units >= spec.columns.stop))

    def read(matrix: StoredMatrix) -> QuantizedMatrix:
        if found := format.read(matrix, weights):
            return found
        raise _mixed(spec, f"{matrix.name} is not quantised")

    def shards() -> Iterator[tuple[QuantizedMatrix, QuantizedMatrix]]:
        forms = set()
        for expert in spec.held:
            *inward, outward = stored_matrices(kept, weights, expert)
            down = read(outward)
            if down.order is None:
                gate, up = map(read, inward)
            else:
                whole = replace(spec, columns=range(spec.moe.intermediate_size))
                inward = list(stored_matrices(whole, weights, expert)[:2])
                gate, up = (take_rows(read(each), down.order[units]) for each in inward)
            gate_up, *rest = join([zero_rows(gate, foreign), up])
            forms.add((gate.form, down.form))
            if rest and gate.form == up.form:
                raise _mixed(spec, f"those of expert {expert} differ in their activation order")
            if rest or len(forms) > 1:
                raise _mixed(spec, f"expert {expert} has {gate.form}, {up.form} and {down.form}")
            assert isinstance(gate_up, QuantizedMatrix)
            yield gate_up, take_groups(down, kept.columns)

    options = expert_options(kept, weights, adds_bias=spec.columns.start == 0)
    if options.gate_up_bias is not None:
        options.gate_up_bias[:, foreign] = 0
    count = len(spec.held)
    return ops.prepare_quantized_experts(shards(), count, weights.dtype, spec.held.start, options)


def _mixed(spec: ExpertsSpec, how: str) -> StartupError:
    return StartupError(
        f"The experts of {spec.name} must all be quantised in one way, with gate and up alike, "
        f"but {how}."
    )
