"""What a layer asks of a weight format. It names its matrices and its shard, and no tensor type."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from gpu_worker.checkpoint.config import MoEConfig
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.moe import Clamp, ExpertActivation
from gpu_worker.kernels.ops import Experts, Linear, Ops, Table


class Projection(NamedTuple):
    """One matrix of the checkpoint."""

    name: str  # of its module, such as model.layers.0.self_attn.q_proj
    outputs: int
    rows: range  # the outputs that this rank computes


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearSpec:
    """One product, whose outputs are those of several projections of one input, side by side."""

    name: str
    parts: tuple[Projection, ...]
    inputs: int
    columns: range  # the inputs that this rank is given
    bias: bool = False
    padding: int = 0  # outputs after those, all zero
    wide: bool = False  # its outputs are float32
    float32: bool = False  # and so are its weights, whatever the model's type
    exact: bool = False  # rounding it would save little, or cost much: a router, a table, a head

    @property
    def adds_bias(self) -> bool:
        """Where ranks sum their results, only the first of them may add the bias."""
        return self.bias and self.columns.start == 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec:
    """A rank's shard of one layer's experts."""

    name: str
    moe: MoEConfig
    hidden_size: int
    held: range  # of the experts
    columns: range  # of each one's intermediate size

    @property
    def gate_and_up_rows(self) -> tuple[range, range]:
        """Where `columns` lie among the outputs of a matrix that holds both gate and up."""
        start, stop, inner = self.columns.start, self.columns.stop, self.moe.intermediate_size
        if self.moe.interleaved:
            return range(2 * start, 2 * stop, 2), range(2 * start + 1, 2 * stop, 2)
        return self.columns, range(inner + start, inner + stop)


def expert_activation(moe: MoEConfig) -> ExpertActivation:
    return Clamp(*moe.clamp) if moe.clamp else moe.activation


class LinearMethod(Protocol):
    def load_linear(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Linear:
        """Read the shard, in whatever form the format stores it, and return its product."""

    def load_matrix(self, spec: LinearSpec, weights: Weights) -> Tensor:
        """The shard as [outputs, inputs] in the model's dtype, for a layer that rearranges it."""

    def load_table(self, spec: LinearSpec, weights: Weights, ops: Ops) -> Table:
        """An embedding. Unless it is `wide` it is only looked up, and may give a narrower type."""

    def load_experts(self, spec: ExpertsSpec, weights: Weights, ops: Ops) -> Experts:
        """The same for experts."""
