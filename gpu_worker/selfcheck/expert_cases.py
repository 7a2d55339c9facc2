"""Cases for a mixture of experts: its router alone, and then its experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import MoEConfig
from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import ExpertOptions, RoutingSpec
from gpu_worker.kernels.ops import Experts, Ops
from gpu_worker.layers.moe import routing_spec
from gpu_worker.quantization.method import expert_activation
from gpu_worker.selfcheck.case import Case, Inputs

DISTINCT_EXPERTS = 3  # a layer repeats these, which keeps the reference quick
CANDIDATES = 8  # rows of logits that are drawn for each one that is used


def expert_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    if moe := inputs.shapes.moe:
        yield from _routing_cases(ops, inputs, moe)
        hidden, width = inputs.shapes.hidden_size, moe.intermediate_size
        gate_up = inputs.weight(DISTINCT_EXPERTS, 2 * width, hidden)
        down = inputs.weight(DISTINCT_EXPERTS, hidden, width)

        def prepare(kinds: Tensor, options: ExpertOptions) -> Experts:
            return ops.prepare_experts(gate_up[kinds], down[kinds], 0, options)

        yield from product_cases(inputs, gate_up, down, prepare)


def _routing_cases(ops: Ops, inputs: Inputs, moe: MoEConfig) -> Iterator[Case]:
    vector = partial(inputs.normal, moe.count, std=0.1, dtype=torch.float32)
    spec = routing_spec(
        moe,
        choice_bias=vector() if moe.router.choice_bias else None,
        expert_scales=vector() + 1 if moe.router.expert_scales else None,
    )

    def route(logits: Tensor) -> Tensor:
        return _by_expert(*ops.route(logits, spec), moe.count)

    for tokens in inputs.token_counts:
        logits = _clear_logits(inputs, moe, spec, tokens)
        expected = _by_expert(*reference.route(logits, spec), moe.count)
        yield Case(f"routing {tokens} tokens", partial(route, logits), expected)


def _clear_logits(inputs: Inputs, moe: MoEConfig, spec: RoutingSpec, tokens: int) -> Tensor:
    """Rows whose choice survives a little noise, so that no rounding error can change it."""
    dtype = torch.float32 if moe.router.float32 else None
    rows = inputs.normal(CANDIDATES * (tokens + 4), moe.router_outputs, dtype=dtype)
    logits, spec = rows[:, : moe.count].float(), replace(spec, expert_scales=None)
    choice = reference.route(logits, spec)[0].sort().values
    changes = logits.new_zeros(len(rows))
    for _ in range(4):
        noise = inputs.normal(*logits.shape, std=2e-3, dtype=torch.float32)
        for noisy in (logits + noise, logits - noise):
            changes += (reference.route(noisy, spec)[0].sort().values != choice).any(1)
    return rows[changes.argsort(stable=True)[:tokens]][:, : moe.count]


def _by_expert(ids: Tensor, weights: Tensor, count: int) -> Tensor:
    """[tokens, experts], so that the order of a token's choices does not matter."""
    return weights.new_zeros(len(ids), count).scatter_add_(1, ids.long(), weights)


def product_cases(
    inputs: Inputs,
    gate_up: Tensor,
    down: Tensor,
    prepare: Callable[[Tensor, ExpertOptions], Experts],
) -> Iterator[Case]:
    """`prepare` is told which of these distinct experts each of the layer's is."""
    moe, held, (_, hidden, width) = inputs.shapes.moe, inputs.shapes.held_experts, down.shape
    assert moe
    kinds = torch.arange(held, device=inputs.device) % DISTINCT_EXPERTS
    distinct = repeated = ExpertOptions(activation=expert_activation(moe))
    if moe.bias:
        # Large enough that some gates and ups pass the clamp.
        before = inputs.normal(DISTINCT_EXPERTS, 2 * width, std=moe.clamp[1] if moe.clamp else 1)
        after = inputs.normal(DISTINCT_EXPERTS, hidden)
        distinct = replace(distinct, gate_up_bias=before, down_bias=after)
        repeated = replace(distinct, gate_up_bias=before[kinds], down_bias=after[kinds])
    experts = prepare(kinds, repeated)

    # A GPU has another tiling for when each expert gets many tokens.
    for tokens in (*inputs.token_counts, 17 * held // moe.top_k):
        x = inputs.normal(tokens, hidden)
        ids = torch.stack([inputs.shuffled(moe.count)[: moe.top_k] for _ in range(tokens)])
        weights = inputs.normal(tokens, moe.top_k, dtype=torch.float32).softmax(-1)
        own = torch.where(ids < held, ids % DISTINCT_EXPERTS, -1)
        expected = reference.experts(x, own, weights, gate_up, down, 0, distinct)
        work = 6 * tokens * moe.top_k * hidden * width * held // moe.count
        run = partial(experts, x, ids.int(), weights)
        yield Case(f"{tokens} tokens", run, expected, operations=work)
