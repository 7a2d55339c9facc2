"""The gated delta net in PyTorch, a token at a time: the reference for C and Triton.

It also serves where neither of them does. It reads values, so on a GPU it waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.delta_net import KEY_EPS, DeltaNetSlots, DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.state_cache import StateCache


def delta_net(x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch) -> Tensor:
    assert batch.rows is not None
    out, slots = x.new_zeros(len(x), net.shape.outputs), DeltaNetSlots.of(cache, net.shape)
    starts, rows = batch.query_start_loc.tolist(), batch.rows.tolist()
    for request, end in enumerate(batch.seq_lens.tolist()):
        first, last = starts[request : request + 2]
        if end and first < last:
            own = DeltaNetSlots(*(each[rows[request]] for each in slots))
            out[first:last] = _one_request(x[first:last], net, own, end - (last - first))
    return out


def _one_request(x: Tensor, net: DeltaNetWeights, slot: DeltaNetSlots, start: int) -> Tensor:
    """`start` is the position of its first token."""
    shape = net.shape
    channels, gates, betas, steps = x.float().split_with_sizes(shape.projections, dim=1)
    mixed = _convolve(channels, net.conv, slot.inputs, start)
    pairs, values = mixed.tensor_split([-shape.outputs], dim=1)
    pairs = pairs.reshape(len(x), 2, shape.key_heads, -1).repeat_interleave(shape.readers, dim=2)
    queries, keys = (pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + KEY_EPS)).unbind(1)
    read = _delta_rule(
        queries * shape.key_dim**-0.5,
        keys,
        values.reshape(len(x), shape.value_heads, -1),
        betas.sigmoid()[..., None],
        torch.exp(-net.rates * F.softplus(steps + net.step_bias))[..., None],
        slot,
        start,
    )
    normed = read * torch.rsqrt(read.square().mean(-1, keepdim=True) + net.eps) * net.norm
    return normed.flatten(1) * F.silu(gates)


def _convolve(x: Tensor, weight: Tensor, ring: Tensor, start: int) -> Tensor:
    positions = torch.arange(start - len(weight) + 1, start + len(x), device=x.device)
    earlier = positions[: len(weight) - 1]
    window = torch.cat((torch.where(earlier[:, None] >= 0, ring[earlier % len(ring)], 0), x))
    kept = min(len(x), len(ring))
    ring[positions[-kept:] % len(ring)] = x[-kept:]
    return F.silu((window.unfold(0, len(weight), 1) * weight.T).sum(-1))


def _delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    betas: Tensor,
    decays: Tensor,
    slot: DeltaNetSlots,
    start: int,
) -> Tensor:
    """The inputs and the result are [tokens, value_heads, a head's width]."""
    lag, widths = slot.updates.shape[1], [keys.shape[2], values.shape[2], 1]
    applied = min(max(int(slot.applied[0]), start - lag, 0), start)
    settled = max(applied, start + len(keys) - lag)  # the tokens that the stored state will hold
    if not start:
        slot.state.zero_()
    state, out = slot.state.clone(), torch.empty_like(values)
    for position in range(applied, start + len(keys)):
        if (token := position - start) < 0:
            key, delta, decay = slot.updates[:, position % lag].split_with_sizes(widths, dim=1)
        else:
            key, decay = keys[token], decays[token]
            delta = betas[token] * (values[token] - decay * _read(state, key))
        state.mul_(decay[..., None]).addcmul_(delta[..., None], key[:, None])
        if position + 1 == settled:
            slot.state.copy_(state)
        if token >= 0:
            out[token] = _read(state, queries[token])
            if position >= settled:
                slot.updates[:, position % lag] = torch.cat((key, delta, decay), dim=1)
    slot.applied.fill_(settled)
    return out


def _read(state: Tensor, key: Tensor) -> Tensor:
    return (state @ key[..., None])[..., 0]
