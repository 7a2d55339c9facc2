"""A mixture of experts, in the place of a layer's MLP.

Every rank of the tensor group has every token and routes it the same way. A rank holds either a
slice of each expert or, under expert parallelism, some experts whole. Both give a partial result
for an all-reduce, so no token is sent anywhere and no shape depends on the routing.
"""

from torch import Tensor

from gpu_worker.checkpoint.config import MoEConfig
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import ExpertsSpec, Projection


class MoE:
    def __init__(self, build: LayerBuilder, name: str, moe: MoEConfig) -> None:
        held, columns = range(moe.count), range(moe.intermediate_size)
        if build.group.expert_parallel:
            held = build.share(moe.count)
        else:
            columns = build.share(moe.intermediate_size)
        spec = ExpertsSpec(
            name=name, moe=moe, hidden_size=build.config.hidden_size, held=held, columns=columns
        )
        method = build.method_for(f"{name}.experts")
        self.experts = method.load_experts(spec, build.weights, build.ops)
        scores = Projection(f"{name}.{moe.router.module}", moe.count, range(moe.count))
        self.router = ColumnParallelLinear(build, scores.name, [scores], bias=False)
        self.config, self.ops, self.group = moe, build.ops, build.group

    def __call__(self, x: NormedInput, batch: ForwardBatch) -> Tensor:
        normed = x.tensor()
        scores = self.router(normed, batch)  # [tokens, experts]
        ids, weights = self.ops.route(scores, self.config.top_k, self.config.renormalize)
        return self.group.all_reduce(self.experts(normed, ids, weights))
