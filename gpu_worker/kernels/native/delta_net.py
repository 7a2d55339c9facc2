"""Launches the two kernels of `csrc/delta_net.c`."""

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import KEY_EPS, DeltaNetSlots, DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import as_rows
from gpu_worker.kernels.state_cache import StateCache


def delta_net(
    launcher: Launcher, x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch
) -> Tensor:
    shape, tokens, slots = net.shape, len(x), DeltaNetSlots.of(cache, net.shape)
    channels, gates, betas, steps = as_rows(x).split_with_sizes(shape.projections, dim=1)
    mixed = launcher.empty(tokens, shape.channels, torch.float32)
    out = launcher.empty(tokens, shape.outputs, x.dtype)
    requests = {
        "requests": len(batch.seq_lens),
        "query_start_loc": batch.query_start_loc,
        "seq_lens": batch.seq_lens,
        "slots": batch.rows,
    }
    launcher.launch(
        "causal_conv",
        tokens,
        x=channels,
        weight=net.conv,
        taps=shape.taps,
        ring=slots.inputs,
        ring_size=shape.ring,
        ring_stride=slots.inputs.stride(0),
        batch=requests,
        out=mixed,
    )
    launcher.launch(
        "delta_rule",
        tokens,
        mixed=mixed,
        gates=gates,
        betas=betas,
        steps=steps,
        key_heads=shape.key_heads,
        value_heads=shape.value_heads,
        key_dim=shape.key_dim,
        value_dim=shape.value_dim,
        rates=net.rates,
        step_bias=net.step_bias,
        norm=net.norm,
        eps=net.eps,
        key_eps=KEY_EPS,
        lag=shape.lag,
        state=slots.state,
        state_stride=slots.state.stride(0),
        updates=slots.updates,
        updates_stride=slots.updates.stride(0),
        applied=slots.applied,
        applied_stride=slots.applied.stride(0),
        batch=requests,
        out=out,
    )
    return out
