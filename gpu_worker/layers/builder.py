"""What every layer is built from."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import share
from gpu_worker.kernels.ops import Linear, Ops
from gpu_worker.layers.rope import rope_table
from gpu_worker.quantization.method import LinearSpec, MethodFor


@dataclass(frozen=True, kw_only=True)
class LayerBuilder:
    config: DecoderConfig
    weights: Weights
    method_for: MethodFor
    ops: Ops
    group: Group
    max_context: int

    def share(self, total: int) -> range:
        """This rank's part of a dimension that the tensor-parallel group splits."""
        return share(total, self.group.tp_size, self.group.tp_rank)

    def norm(self, name: str, width: int | None = None) -> Tensor:
        return self.weights.read(f"{name}.weight", (width or self.config.hidden_size,))

    def linear(self, spec: LinearSpec) -> Linear:
        return self.method_for(spec.name).load_linear(spec, self.weights, self.ops)

    @cached_property
    def cos_sin(self) -> Tensor:
        """Rope's table, which the layers share."""
        table = rope_table(self.config.rope, self.config.head_dim, self.max_context)
        return table.to(self.weights.device)
