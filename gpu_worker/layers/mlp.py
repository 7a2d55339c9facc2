"""The gated MLP."""

from torch import Tensor

from gpu_worker.checkpoint.config import MLPConfig
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import Projection


class MLP:
    def __init__(self, build: LayerBuilder, name: str, mlp: MLPConfig) -> None:
        size, bias = mlp.intermediate_size, mlp.bias
        shard = build.share(size)
        parts = [Projection(f"{name}.{part}", size, shard) for part in ("gate_proj", "up_proj")]
        self.gate_up_proj = ColumnParallelLinear(build, f"{name}.gate_up_proj", parts, bias)
        self.down_proj = RowParallelLinear(build, f"{name}.down_proj", size, shard, bias)
        self.activation = mlp.activation

    def __call__(self, x: NormedInput, batch: ForwardBatch) -> Tensor:
        return self.down_proj(self.gate_up_proj.after_norm(x, batch, self.activation), batch)
