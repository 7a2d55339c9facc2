"""BERT and its kin, over a flat batch of whole texts with no padding between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.checkpoint.families.encoders import EncoderConfig
from gpu_worker.checkpoint.weights import Weights, is_harmless, unexpected_tensor
from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.ops import Linear, Ops
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.quantization.method import LinearMethod, LinearSpec, Projection
from octavo_core.protocol.plan import NewRequest


class EncoderBatch(NamedTuple):
    token_ids: Tensor  # [tokens] int32
    places: Tensor  # the same: each token's type times the number of positions, plus its position
    tokens: Packing
    first_tokens: Packing  # one row for each text


@dataclass(frozen=True, kw_only=True)
class EncoderBuilder:
    config: EncoderConfig
    weights: Weights
    method: LinearMethod
    ops: Ops

    def linear(self, names: Sequence[str], outputs: int, inputs: int) -> Linear:
        """One product for all of these projections."""
        parts = tuple(Projection(name, outputs, range(outputs)) for name in names)
        spec = LinearSpec(
            name=names[0], parts=parts, inputs=inputs, columns=range(inputs), bias=True
        )
        return self.method.load_linear(spec, self.weights, self.ops)

    def norm(self, module: str) -> tuple[Tensor, Tensor, float]:
        weight, bias = (
            self.weights.read(f"{module}.LayerNorm.{leaf}", (self.config.hidden_size,))
            for leaf in ("weight", "bias")
        )
        return weight, bias, self.config.norm_eps


class Embeddings:
    def __init__(self, build: EncoderBuilder) -> None:
        config, weights, self._ops = build.config, build.weights, build.ops

        def table(name: str, rows: int) -> Tensor:
            shape = rows, config.hidden_size
            return weights.read_floats(f"embeddings.{name}_embeddings.weight", shape)

        self._words = table("word", config.vocab_size).to(weights.device, weights.dtype, copy=True)
        types = table("token_type", config.token_types).float()
        # One look-up then serves for both.
        places = types[:, None] + table("position", config.positions)
        self._places = places.flatten(0, 1).to(weights.device, weights.dtype)
        self._norm = build.norm("embeddings")

    def __call__(self, batch: EncoderBatch) -> Tensor:
        words = self._ops.embed(self._words, batch.token_ids)
        return self._ops.layer_norm(words, self._ops.embed(self._places, batch.places), *self._norm)


class EncoderLayer:
    def __init__(self, build: EncoderBuilder, name: str) -> None:
        self._config, self._ops = build.config, build.ops
        hidden, inner = build.config.hidden_size, build.config.intermediate_size
        projections = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
        self.qkv = build.linear(projections, hidden, hidden)
        self._out = build.linear([f"{name}.attention.output.dense"], hidden, hidden)
        self._attention_norm = build.norm(f"{name}.attention.output")
        self._up = build.linear([f"{name}.intermediate.dense"], inner, hidden)
        self._down = build.linear([f"{name}.output.dense"], hidden, inner)
        self._mlp_norm = build.norm(f"{name}.output")

    def after_qkv(self, x: Tensor, qkv: Tensor, batch: EncoderBatch, first_only: bool) -> Tensor:
        ops, config, rows = self._ops, self._config, batch.tokens
        queries, keys, values = qkv.chunk(3, dim=1)
        if first_only:
            firsts, rows = rows.starts[:-1], batch.first_tokens
            x, queries = ops.embed(x, firsts), ops.embed(queries, firsts)
        q, k, v = (each.view(len(each), config.heads, -1) for each in (queries, keys, values))
        mixed = ops.encoder_attention(q, k, v, rows, batch.tokens).flatten(1)
        x = ops.layer_norm(self._out(mixed), x, *self._attention_norm)
        inner = ops.gelu(self._up(x), config.approximate_gelu)
        return ops.layer_norm(self._down(inner), x, *self._mlp_norm)


class Encoder:
    def __init__(self, build: EncoderBuilder) -> None:
        self._config, self.device = build.config, build.weights.device
        self._embeddings = Embeddings(build)
        names = (f"encoder.layer.{index}" for index in range(build.config.layers))
        self._layers = [EncoderLayer(build, name) for name in names]
        _refuse_unread(build.weights, build.config)

    def batch(self, requests: Sequence[NewRequest]) -> EncoderBatch:
        """It reaches the device in one copy."""
        lengths = tuple(len(request.token_ids) for request in requests)
        arrays = (
            np.concatenate([request.token_ids for request in requests]),
            np.concatenate([self._places(request) for request in requests]),
            np.cumsum((0, *lengths)),
            np.arange(len(requests) + 1),
        )
        ids, places, starts, texts = to_device([x.astype(np.int32) for x in arrays], self.device)
        return EncoderBatch(
            ids, places, Packing(starts, lengths), Packing(texts, (1,) * len(requests))
        )

    def forward(self, batch: EncoderBatch, first_only: bool) -> Tensor:
        """[tokens, hidden]. Or each text's first token alone, which spares most of a layer."""
        return self.finish(*self.begin(batch), batch, first_only)

    def begin(self, batch: EncoderBatch) -> tuple[Tensor, Tensor]:
        """What every token needs: the last layer's input, and its queries, keys and values."""
        x = self._embeddings(batch)
        for layer in self._layers[:-1]:
            x = layer.after_qkv(x, layer.qkv(x), batch, first_only=False)
        return x, self._layers[-1].qkv(x)

    def finish(self, x: Tensor, qkv: Tensor, batch: EncoderBatch, first_only: bool) -> Tensor:
        return self._layers[-1].after_qkv(x, qkv, batch, first_only)

    def _places(self, request: NewRequest) -> Array:
        config, places = self._config, np.arange(len(request.token_ids))
        if config.padding_id is not None:
            counted = request.token_ids != config.padding_id
            places = counted.cumsum() * counted + config.padding_id
        if request.second_segment and config.token_types > 1:
            places[request.second_segment :] += config.positions
        return places


def load_classifier(build: EncoderBuilder) -> Callable[[Tensor], Tensor]:
    """From first tokens to scores, in float32: 16 bits would make ties among the documents."""
    weights, hidden = build.weights, build.config.hidden_size
    of_bert = build.config.model_type == "bert"

    def read(name: str, *shape: int) -> Tensor:
        return weights.read_floats(name, shape).to(weights.device, torch.float32, copy=True)

    def linear(name: str, outputs: int) -> Linear:
        weight, bias = read(f"{name}.weight", outputs, hidden), read(f"{name}.bias", outputs)
        return build.ops.prepare_linear(weight, bias, wide=True)

    dense = linear("pooler.dense" if of_bert else "classifier.dense", hidden)
    score = linear("classifier" if of_bert else "classifier.out_proj", 1)
    return lambda x: score(dense(x).tanh())


def _refuse_unread(weights: Weights, config: EncoderConfig) -> None:
    """A head may go unused. Any other tensor that was left out would change the output."""
    for name in weights.names:
        in_body = name.startswith(("embeddings.", "encoder."))
        derived = is_harmless(name) or name == "embeddings.token_type_ids"
        if in_body and name not in weights.used and not derived:
            raise unexpected_tensor(name, config.model_type)
