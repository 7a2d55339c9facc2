"""Where a checkpoint keeps a layer's experts. Its tensors tell, for one family may use any form.

separate     experts.7.gate_proj.weight, and so on: three matrices for each expert
stacked      [experts, 2 * width, hidden] and [experts, hidden, width]
transposed   the same two, with their last two dimensions swapped
"""

from dataclasses import replace
from typing import NamedTuple

from gpu_worker.checkpoint.config import STACKED_EXPERTS, MoEConfig
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.quantization.format import StoredMatrix
from gpu_worker.quantization.method import ExpertsSpec


class Stacked(NamedTuple):
    """The names of the two tensors that hold all experts."""

    gate_up: str
    down: str
    transposed: bool


def as_stored(moe: MoEConfig, layer: str, weights: Weights) -> MoEConfig:
    """A trainer may save the names of transformers' modules in place of the published ones."""
    published = f"{layer}.{moe.module}.{moe.router.module}.weight"
    if published in weights.names or f"{layer}.mlp.gate.weight" not in weights.names:
        return moe
    bias = moe.router.choice_bias and "e_score_correction_bias"
    return replace(
        moe,
        module="mlp",
        router=replace(moe.router, module="gate", choice_bias=bias),
        shared=moe.shared and replace(moe.shared, module="shared_experts"),
    )


def as_split(moe: MoEConfig, name: str, weights: Weights) -> MoEConfig:
    """A quantiser may split the stacks that a model was published with."""
    if moe.bias or not weights.has_matrix(f"{name}.experts.0.down_proj"):
        return moe
    return replace(moe, names=MoEConfig.names)


def stored_matrices(spec: ExpertsSpec, weights: Weights, expert: int) -> list[StoredMatrix]:
    """The shard's rows of one expert's gate and up, and all of its down."""
    hidden, inner = spec.hidden_size, spec.moe.intermediate_size
    if not (stacked := find_stacked(spec, weights)):
        gate, up, down = (f"{spec.name}.experts.{expert}.{matrix}" for matrix in spec.moe.names)
        inward = [StoredMatrix(name, inner, hidden, spec.columns) for name in (gate, up)]
        return [*inward, StoredMatrix(down, hidden, inner, range(hidden))]
    place = expert, spec.moe.count, stacked.transposed
    halves = spec.gate_and_up_rows
    inward = [StoredMatrix(stacked.gate_up, 2 * inner, hidden, rows, *place) for rows in halves]
    return [*inward, StoredMatrix(stacked.down, hidden, inner, range(hidden), *place)]


def find_stacked(spec: ExpertsSpec, weights: Weights) -> Stacked | None:
    """None if each expert has tensors of its own."""
    moe, hidden = spec.moe, spec.hidden_size
    stack = f"{spec.name}.{STACKED_EXPERTS[0]}"
    is_held = stack in weights.names or f"{stack}_packed" in weights.names
    names = STACKED_EXPERTS if is_held else moe.names
    if len(names) != 2:
        return None
    gate_up, down = (f"{spec.name}.{name}" for name in names)
    # Either matrix may be square, as gpt-oss's down is, but never both.
    name, rows = gate_up, 2 * moe.intermediate_size
    if rows == hidden:
        name, rows = down, hidden
    # With two codes to a byte, a matrix that is not transposed may be square too.
    sides = weights.shape(name)[1:] if name in weights.names else ()
    return Stacked(gate_up, down, sides[1:] == (rows,) and sides[0] != rows)
