"""Steps of a gated delta net, each checked against transformers' module over the whole text."""

from dataclasses import replace
from functools import cache

import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5GatedDeltaNet,
    torch_chunk_gated_delta_rule,
)

from gpu_worker.kernels.delta_net import DeltaNetShape, DeltaNetWeights
from gpu_worker.selfcheck.case import TOLERANCES, worst_error
from gpu_worker.selfcheck.delta_net_cases import batch_of, stale_cache

# Neither width fills a vector or a tile, and the values are more than one strip.
SHAPE = DeltaNetShape(key_heads=1, value_heads=2, key_dim=12, value_dim=70, taps=4, lag=3)


@cache
def module_of(shape):
    """Its input is already projected: each of its products only picks out columns."""
    config = AutoConfig.for_model(
        "qwen3_5_text",
        hidden_size=sum(shape.projections),
        linear_num_key_heads=shape.key_heads,
        linear_num_value_heads=shape.value_heads,
        linear_key_head_dim=shape.key_dim,
        linear_value_head_dim=shape.value_dim,
        linear_conv_kernel_dim=shape.taps,
    )
    torch.manual_seed(0)
    module = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    products = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    columns = torch.eye(config.hidden_size).split(shape.projections)
    for product, weight in zip(products, columns, strict=True):
        product.weight.copy_(weight)
    module.out_proj = torch.nn.Identity()
    module.A_log.copy_(torch.linspace(-4, -1, shape.value_heads))
    module.dt_bias.normal_()
    module.norm.weight.normal_(1, 0.2)
    return module


class Session:
    """Requests in slots of NaN. Each step's tokens are new, as after a rejected draft."""

    def __init__(self, ops, device="cpu", dtype=torch.float32, shape=SHAPE):
        self.ops, self.device, self.dtype, self.shape = ops, device, dtype, shape
        self.module = module = module_of(replace(shape, lag=0))
        self.net = DeltaNetWeights(
            shape=shape,
            conv=module.conv1d.weight[:, 0].T.contiguous().to(device),
            rates=module.A_log.exp().to(device),
            step_bias=module.dt_bias.to(device),
            norm=module.norm.weight.to(device),
            eps=module.norm.variance_epsilon,
        )
        self.cache = stale_cache(shape, 4, torch.device(device))
        self.texts = [self.tokens(0)] * 4

    def tokens(self, count):
        return torch.randn(count, sum(self.shape.projections)).to(self.dtype)

    def run(self, x, runs, **changes):
        batch = replace(batch_of(runs, 1 + self.shape.lag, torch.device(self.device)), **changes)
        return self.ops.delta_net(x.to(self.device), self.net, self.cache, batch).cpu()

    def step(self, *runs):
        parts = [self.tokens(run.tokens) for run in runs]
        results = self.run(torch.cat(parts), runs).split([run.tokens for run in runs])
        for run, part, result in zip(runs, parts, results, strict=True):
            self.check(run, part, result)

    def check(self, run, part, result):
        text = self.texts[run.slot] = torch.cat((self.texts[run.slot][: run.start], part))
        expected = self.module(text.float()[None])[0, run.start :].to(self.dtype)
        assert worst_error(result, expected) < TOLERANCES[self.dtype] / 2, run


class FakeChunkedRule:
    """Stands in for fla's kernels, which need a GPU, with transformers' PyTorch version of them."""

    shortest = 8
    calls = 0

    def __call__(self, shape, mixed, strengths, state, dtype):
        self.calls += 1
        keys = shape.key_heads * shape.key_dim
        q, k, v = mixed[None].split([keys, keys, shape.outputs], dim=2)
        read, after = torch_chunk_gated_delta_rule(
            q.unflatten(2, (shape.key_heads, -1)),
            k.unflatten(2, (shape.key_heads, -1)),
            v.unflatten(2, (shape.value_heads, -1)),
            beta=strengths[None, :, 0],
            g=strengths[None, :, 1],
            initial_state=state.mT[None],
            output_final_state=True,
        )
        return read[0].to(dtype), after[0].mT.contiguous()
