"""The layers that every family shares, each holding only its rank's share of the weights.

Attention and the MLP are split the same way. The first product is cut by its outputs and the
second by its inputs, so what lies between them never leaves the rank. Each returns a partial
result, and the decoder sums those over the tensor group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.checkpoint.config import DecoderConfig
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import share, share_heads
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import HeadNorm, KVCache, Linear, Ops


@dataclass(frozen=True)
class Builder:
    """What every layer is built from."""

    config: DecoderConfig
    weights: Weights
    ops: Ops
    group: Group

    def share(self, total: int) -> range:
        return share(total, self.group.tp_size, self.group.tp_rank)

    def norm(self, name: str, width: int | None = None) -> Tensor:
        return self.weights.read(f"{name}.weight", (width or self.config.hidden_size,))

    def split_outputs(self, parts: Sequence[tuple[str, int, range]], bias: bool) -> Linear:
        """One product in place of several, each given as (name, its outputs, those kept here)."""
        width, kept = self.config.hidden_size, [len(rows) for _, _, rows in parts]
        weight = self.weights.empty(sum(kept), width)
        for out, (name, outputs, rows) in zip(torch.split(weight, kept), parts, strict=True):
            self.weights.read_into(out, f"{name}.weight", (outputs, width), rows)
        if not bias:
            return self.ops.prepare_linear(weight)
        biases = [self.weights.read(f"{name}.bias", (size,), rows) for name, size, rows in parts]
        return self.ops.prepare_linear(weight, torch.cat(biases))

    def split_inputs(self, name: str, inputs: int, columns: range, bias: bool) -> Linear:
        """This rank's term of a product that leads back to the hidden size."""
        width = self.config.hidden_size
        weight = self.weights.read(f"{name}.weight", (width, inputs), range(width), columns)
        offset = self.weights.read(f"{name}.bias", (width,)) if bias else None
        # The terms are summed, so only one of them may carry the bias.
        return self.ops.prepare_linear(weight, offset if self.group.tp_rank == 0 else None)


class Attention:
    def __init__(self, build: Builder, name: str, window: int | None) -> None:
        config, group, dim = build.config, build.group, build.config.head_dim
        heads = share_heads(config.heads, config.kv_heads, group.tp_size, group.tp_rank)
        query = range(heads.query.start * dim, heads.query.stop * dim)
        kv = range(heads.kv.start * dim, heads.kv.stop * dim)
        parts = [
            (f"{name}.q_proj", config.heads * dim, query),
            (f"{name}.k_proj", config.kv_heads * dim, kv),
            (f"{name}.v_proj", config.kv_heads * dim, kv),
        ]
        self.qkv = build.split_outputs(parts, config.qkv_bias)
        self.output = build.split_inputs(
            f"{name}.o_proj", config.heads * dim, query, config.output_bias
        )
        self.norm = None
        if config.qk_norm:
            norms = build.norm(f"{name}.q_norm", dim), build.norm(f"{name}.k_norm", dim)
            self.norm = HeadNorm(*norms, config.norm_eps)
        self.kv_shape = (len(heads.kv), dim)
        self.ops, self.scale, self.window = build.ops, config.attention_scale, window

    def __call__(self, x: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch) -> Tensor:
        queries = self.ops.rope_and_store(self.qkv(x), cos_sin, cache, batch, self.norm)
        attended = self.ops.attention(queries, cache, batch, self.scale, self.window)
        return self.output(attended.flatten(1))


class MLP:
    def __init__(self, build: Builder, name: str) -> None:
        inner, bias = build.config.intermediate_size, build.config.mlp_bias
        mine = build.share(inner)
        parts = [(f"{name}.gate_proj", inner, mine), (f"{name}.up_proj", inner, mine)]
        self.gate_up = build.split_outputs(parts, bias)
        self.down = build.split_inputs(f"{name}.down_proj", inner, mine, bias)
        self.ops = build.ops

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.ops.silu_and_mul(self.gate_up(x)))


class Embedding:
    """A rank's run of the vocabulary. Runs are padded to one length, as gathering needs."""

    def __init__(self, build: Builder, name: str) -> None:
        vocab, width, group = build.config.vocab_size, build.config.hidden_size, build.group
        length = -(-vocab // group.tp_size)
        self.first = group.tp_rank * length
        rows = range(vocab)[self.first : self.first + length]
        self.table = build.weights.empty(length, width)
        self.table[len(rows) :] = 0
        build.weights.read_into(self.table[: len(rows)], name, (vocab, width), rows)
        self.group = group

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self.group.tp_size == 1:
            return F.embedding(token_ids, self.table)
        rows = token_ids - self.first
        nearest = rows.clamp(0, len(self.table) - 1)
        found = F.embedding(nearest, self.table)
        return self.group.all_reduce(found.masked_fill_((rows != nearest)[:, None], 0))


class LMHead:
    def __init__(self, build: Builder, embedding: Embedding) -> None:
        self.project = build.ops.prepare_linear(embedding.table)
        self.config, self.group = build.config, build.group

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.group.all_gather(self.project(hidden))[:, : self.config.vocab_size]
        logits = logits.float().contiguous()
        return logits if self.config.logit_scale == 1 else logits.mul_(self.config.logit_scale)
