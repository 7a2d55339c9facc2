"""A mixture of experts, in the place of a layer's MLP.

Every rank of the tensor group has every token and routes it the same way. A rank holds either a
slice of each expert or, under expert parallelism, some experts whole. Both give a partial result
for the decoder to sum, so no token is sent anywhere and no shape depends on the routing.
"""

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import MoEConfig
from gpu_worker.layers.linear import Builder


class MoE:
    def __init__(self, build: Builder, name: str, experts: MoEConfig) -> None:
        hidden = build.config.hidden_size
        held, columns = range(experts.count), range(experts.intermediate_size)
        if build.group.expert_parallel:
            held = build.share(experts.count)
        else:
            columns = build.share(experts.intermediate_size)
        gate_up = build.weights.empty(len(held), 2 * len(columns), hidden)
        down = build.weights.empty(len(held), hidden, len(columns))
        gate, up = gate_up.chunk(2, dim=1)
        read = _read_stacked if len(experts.names) == 2 else _read_separate
        read(build, name, experts, held, columns, (gate, up, down))
        router = build.weights.read(f"{name}.{experts.router}.weight", (experts.count, hidden))
        self.router = build.ops.prepare_linear(router)
        self.experts = build.ops.prepare_experts(gate_up, down, held.start)
        self.top_k, self.renormalize = experts.top_k, experts.renormalize

    def __call__(self, x: Tensor) -> Tensor:
        scores = self.router(x)  # [tokens, experts]
        if self.renormalize:  # which comes to a softmax over the chosen experts alone
            best, ids = scores.topk(self.top_k)
            weights = best.softmax(-1, dtype=torch.float32)
        else:
            weights, ids = scores.softmax(-1, dtype=torch.float32).topk(self.top_k)
        return self.experts(x, ids, weights)


Matrices = tuple[Tensor, Tensor, Tensor]  # gate, up and down of the experts held here


def _read_separate(
    build: Builder, name: str, experts: MoEConfig, held: range, columns: range, into: Matrices
) -> None:
    hidden, inner, read = (
        build.config.hidden_size,
        experts.intermediate_size,
        build.weights.read_into,
    )
    for expert, gate, up, down in zip(held, *into, strict=True):
        names = [f"{name}.experts.{expert}.{matrix}.weight" for matrix in experts.names]
        read(gate, names[0], (inner, hidden), columns)
        read(up, names[1], (inner, hidden), columns)
        read(down, names[2], (hidden, inner), range(hidden), columns)


def _read_stacked(
    build: Builder, name: str, experts: MoEConfig, held: range, columns: range, into: Matrices
) -> None:
    hidden, inner, read = (
        build.config.hidden_size,
        experts.intermediate_size,
        build.weights.read_into,
    )
    gate, up, down = into
    gate_up_name, down_name = (f"{name}.{matrix}.weight" for matrix in experts.names)
    shape = (experts.count, 2 * inner, hidden)
    read(gate, gate_up_name, shape, held, columns)
    read(up, gate_up_name, shape, held, range(inner + columns.start, inner + columns.stop))
    read(down, down_name, (experts.count, hidden, inner), held, range(hidden), columns)
