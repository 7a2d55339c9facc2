# mypy: allow-untyped-decorators
"""MoE routing (top-k softmax or sigmoid, grouped top-k) in one launch, in place of up to a dozen.

A program holds one token's scores in registers, with a row for each group of experts, and takes
the best that is left `top_k` times. Of equal scores the first wins, so all ranks choose alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels.gpu.tiles import power_of_two
from gpu_worker.kernels.moe import RoutingSpec


def route(logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    spec.check(experts)
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    ids = logits.new_empty(tokens, spec.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, spec.top_k, dtype=torch.float32)
    size = experts // spec.groups
    _choose_experts[(tokens,)](
        logits,
        spec.choice_bias,
        spec.expert_scales,
        ids,
        weights,
        logits.stride(0),
        spec.scale,
        GROUPS=spec.groups,
        SIZE=size,
        TOP_GROUPS=spec.top_groups,
        TOP_K=spec.top_k,
        SIGMOID=spec.sigmoid,
        RENORMALIZE=spec.renormalize,
        TILE_GROUPS=power_of_two(spec.groups),
        TILE_SIZE=power_of_two(size),
        TILE_K=power_of_two(spec.top_k),
        num_warps=1,
    )
    return ids, weights


@triton.jit(do_not_specialize=["stride"])
def _choose_experts(
    logits: tl.tensor, choice_bias: tl.tensor, expert_scales: tl.tensor, ids: tl.tensor,
    weights: tl.tensor, stride: tl.tensor, scale: tl.tensor, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr, TILE_GROUPS: tl.constexpr, TILE_SIZE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, TILE_GROUPS)[:, None], tl.arange(0, TILE_SIZE)[None, :]
    experts = groups * SIZE + members
    free = (groups < GROUPS) & (members < SIZE)
    keys = tl.load(logits + token * stride + experts, free, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(keys)
    else:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    # Alone, logits rank as their scores do, and do not round to ties.
    if choice_bias is not None:
        keys = scores + tl.load(choice_bias + experts, free, 0.0)
    elif TOP_GROUPS < GROUPS:
        keys = scores
    if TOP_GROUPS < GROUPS:
        free &= _best_groups(tl.where(free, keys, -float("inf")), GROUPS, TOP_GROUPS)[:, None]

    choices = tl.arange(0, TILE_K)
    chosen, shares = tl.zeros((TILE_K,), tl.int32), tl.zeros((TILE_K,), tl.float32)
    for choice in tl.static_range(TOP_K):
        best = _first_best(keys, free, experts)
        taken = free & (experts == best)
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(taken, scores, 0.0)), shares)
        free &= experts != best
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    shares *= scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    tl.store(ids + token * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(weights + token * TOP_K + choices, shares, choices < TOP_K)


@triton.jit
def _best_groups(keys: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Marks the rows whose best two keys have the largest sums."""
    groups, members = tl.arange(0, keys.shape[0]), tl.arange(0, keys.shape[1])[None, :]
    first, where = tl.max(keys, 1, return_indices=True)
    sums = first + tl.max(tl.where(members == where[:, None], -float("inf"), keys), 1)
    free = groups < GROUPS
    for _ in tl.static_range(TOP_GROUPS):
        free &= groups != _first_best(sums, free, groups)
    return (groups < GROUPS) & ~free


@triton.jit
def _first_best(keys: tl.tensor, free: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The index of the largest free key. NaN wins, so that the index is always a real one."""
    keys = tl.where(keys != keys, float("inf"), keys)
    best = tl.max(tl.where(free, keys, -float("inf")))
    return tl.min(tl.where(free & (keys == best), indices, 2**30))
