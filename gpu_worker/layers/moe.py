"""A mixture of experts, in the place of a layer's MLP.

A router picks a few experts for each token, and their outputs are summed by its weights. Some
models add a shared expert, which every token goes through.

Every rank of the tensor group has every token and routes it the same way. A rank holds either a
slice of each expert or, under expert parallelism, some experts whole. Both give a partial result
for an all-reduce, so no token is sent anywhere and no shape depends on the routing. Under
data-parallel attention the other tensor groups hold some of the experts, and tokens do travel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import MoEConfig, SharedExpertConfig
from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.moe import RoutingSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.linear import ColumnParallelLinear, LinearLayer
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.expert_layout import as_split
from gpu_worker.quantization.method import ExpertsSpec, LinearSpec, Projection


class Routes(NamedTuple):
    ids: Tensor  # [tokens, top_k] integers
    weights: Tensor  # [tokens, top_k] float32
    shared_gate: Tensor | None  # [tokens, 1]: the logit of the shared expert's weight


class Router:
    def __init__(self, build: LayerBuilder, name: str, moe: MoEConfig) -> None:
        router, hidden = moe.router, build.config.hidden_size
        parts = [Projection(f"{name}.{router.module}", moe.count, range(moe.count))]
        if gate := moe.shared and moe.shared.gate:  # one more output, and no more launches
            parts.append(Projection(f"{name}.{gate}", 1, range(1)))
        logits = LinearSpec(
            name=parts[0].name,
            parts=tuple(parts),
            inputs=hidden,
            columns=range(hidden),
            bias=router.bias,
            padding=moe.router_outputs - sum(part.outputs for part in parts),
            wide=router.float32,
            float32=router.float32,
            exact=True,
        )
        self.logits = LinearLayer(build, logits)

        def vector(tensor: str | None, length: int) -> Tensor | None:
            if tensor is None:
                return None
            out = torch.empty(length, dtype=torch.float32, device=build.weights.device)
            build.weights.read_into(out, f"{name}.{tensor}", (length,))
            return out

        self.spec = routing_spec(
            moe, vector(router.choice_bias, moe.count), vector(router.expert_scales, moe.count)
        )
        norm = vector(router.norm, hidden)
        self.norm = None if norm is None else norm * hidden**-0.5
        self.count, self.gates_shared = moe.count, bool(gate)
        self.ops, self.eps = build.ops, build.config.norm_eps

    def __call__(self, x: NormedInput, batch: ForwardBatch) -> Routes:
        normed = x.tensor()
        if self.norm is not None:
            normed, _ = self.ops.rms_norm(x.stream(), self.norm, self.eps)
        logits, count = self.logits(normed, batch), self.count
        if not self.gates_shared:
            return Routes(*self.ops.route(logits, self.spec), None)
        return Routes(*self.ops.route(logits[:, :count], self.spec), logits[:, count : count + 1])


class SharedExpert:
    """An MLP that leaves its all-reduce to the layer, which has one for both kinds of expert."""

    def __init__(self, build: LayerBuilder, name: str, shared: SharedExpertConfig) -> None:
        size, hidden = shared.intermediate_size, build.config.hidden_size
        shard = build.share(size)
        parts = [Projection(f"{name}.{part}", size, shard) for part in ("gate_proj", "up_proj")]
        self.gate_up_proj = ColumnParallelLinear(build, f"{name}.gate_up_proj", parts, bias=False)
        down = Projection(f"{name}.down_proj", hidden, range(hidden))
        self.down_proj = LinearLayer(
            build, LinearSpec(name=down.name, parts=(down,), inputs=size, columns=shard)
        )
        self.ops = build.ops

    def __call__(self, x: Tensor, gate: Tensor | None, batch: ForwardBatch) -> Tensor:
        gates, ups = self.gate_up_proj(x, batch).chunk(2, dim=1)
        out = self.down_proj(self.ops.act_and_mul(gates, ups, "silu"), batch)
        return out if gate is None else self.ops.act_and_mul(gate, out, "sigmoid")


class MoE:
    def __init__(self, build: LayerBuilder, name: str, moe: MoEConfig) -> None:
        group, hidden, inner = build.group, build.config.hidden_size, moe.intermediate_size
        held = group.experts_of(moe.count, group.dp_rank)
        columns = range(inner) if group.expert_parallel else build.share(inner)
        moe = as_split(moe, name, build.weights)
        spec = ExpertsSpec(name=name, moe=moe, hidden_size=hidden, held=held, columns=columns)
        self.experts = build.method.load_experts(spec, build.weights, build.ops)
        self.exchange = None
        if group.dp_size > 1:
            no_tokens = build.weights.empty(0, hidden)
            self.exchange = AllToAllExperts(self.experts, group, moe.count, moe.top_k, no_tokens)
            build.exchanges.append(self.exchange)
        self.router = Router(build, name, moe)
        self.shared = moe.shared and SharedExpert(build, f"{name}.{moe.shared.module}", moe.shared)
        self.ops, self.group = build.ops, build.group

    def __call__(self, x: NormedInput, batch: ForwardBatch) -> Tensor:
        routes = self.router(x, batch)
        routed = x.tensor(), routes.ids, routes.weights
        out = self.exchange(*routed, batch) if self.exchange else self.experts(*routed)
        if self.shared:
            out = self.ops.add(out, self.shared(x.tensor(), routes.shared_gate, batch))
        return self.group.all_reduce(out)


def routing_spec(
    moe: MoEConfig, choice_bias: Tensor | None, expert_scales: Tensor | None
) -> RoutingSpec:
    return RoutingSpec(
        top_k=moe.top_k,
        sigmoid=moe.router.sigmoid,
        choice_bias=choice_bias,
        groups=moe.router.groups,
        top_groups=moe.router.top_groups,
        renormalize=moe.renormalize,
        scale=moe.router.scale,
        expert_scales=expert_scales,
    )
