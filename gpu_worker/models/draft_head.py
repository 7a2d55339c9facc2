"""What multi-token and EAGLE-3 heads have in common.

A head is a decoder of a layer or so. At position i it reads *features*, made of the model's hidden
states there, and the token at i + 1, and it predicts the token at i + 2. For a draft after the
first the model has no hidden states yet, so the head's own output takes the place of the features.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.ops import KVCache
from gpu_worker.kv_cache.spec import CacheSpec
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.decoder_layer import DecoderLayer
from gpu_worker.layers.linear import RowParallelLinear
from gpu_worker.layers.norm import NormedInput
from gpu_worker.models.model import ForwardOutput


class StoringMixer(Protocol):
    def store(self, x: NormedInput, cache: KVCache, batch: ForwardBatch) -> object:
        """Write the cache as a call would, and attend to nothing."""


class HeadLayer(Protocol):
    """A decoder layer that can also write its KV and do no more."""

    @property
    def mixer(self) -> Any: ...

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]: ...

    def store(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> None: ...


class PlainLayer(DecoderLayer):
    def store(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> None:
        normed = NormedInput(self.ops, x, residual, self.mixer_norm, self.config.norm_eps)
        cast(StoringMixer, self.mixer).store(normed, cache, batch.for_group(cache.group))


class DraftHead(ABC):
    """A `Model` on the last stage's ranks. Each of its batch's tokens is the one at i + 1."""

    first_stage = last_stage = capturable = True

    def __init__(
        self,
        build: LayerBuilder,
        layers: Sequence[HeadLayer],
        final_norm: Tensor,
        embed: Callable[[Tensor], Tensor],
        feeds_normed: bool,
    ) -> None:
        """If `feeds_normed`, a later draft's features come from after the final norm."""
        self.hidden_size = build.config.hidden_size
        self.layer_indices = range(len(layers))
        self.exchanges: Sequence[AllToAllExperts] = build.exchanges
        # A first draft goes back one position, which the scheduler's windows do not allow for.
        self.cache_specs: Sequence[CacheSpec] = [
            replace(layer.mixer.cache_spec, window=None) for layer in layers
        ]
        self._layers, self._final_norm, self._embed = layers, final_norm, embed
        self._feeds_normed = feeds_normed
        self._ops, self._eps = build.ops, build.config.norm_eps

    @abstractmethod
    def features(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens, hidden], from the model's hidden states that it reads, side by side."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Over the model's vocabulary."""

    @abstractmethod
    def _layer_input(
        self, embedded: Tensor, features: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        """The first layer's `x` and `residual`."""

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[Any],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        """`hidden` is the features. The result's one `aux` is those of the next draft."""
        assert hidden is not None
        x, residual = self._up_to_last_layer(hidden, caches, batch)
        x, residual = self._layers[-1](x, residual, caches[-1], batch)
        normed, stream = self._ops.rms_norm(x, self._final_norm, self._eps, residual)
        return ForwardOutput(normed, (normed if self._feeds_normed else stream,))

    def store(self, features: Tensor, caches: Sequence[Any], batch: ForwardBatch) -> None:
        """Write the KV that `forward` would. The last layer's attention and MLP are spared."""
        x, residual = self._up_to_last_layer(features, caches, batch)
        self._layers[-1].store(x, residual, caches[-1], batch)

    def _up_to_last_layer(
        self, features: Tensor, caches: Sequence[Any], batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self._layer_input(self._embed(batch.token_ids), features, batch)
        for layer, cache in zip(self._layers[:-1], caches, strict=False):
            x, residual = layer(x, residual, cache, batch)
        return x, residual

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._ops.rms_norm(x, weight, self._eps)[0]


class JoiningLinear(RowParallelLinear):
    """From several hidden states side by side to one. Each rank multiplies its share of them."""

    def __init__(self, build: LayerBuilder, name: str, count: int) -> None:
        inputs = count * build.config.hidden_size
        super().__init__(build, name, inputs, build.share(inputs), bias=False)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        columns = self.spec.columns
        return super().__call__(x[:, columns.start : columns.stop], batch)


def side_by_side(first: Tensor, *others: Tensor) -> Tensor:
    width = sum(each.shape[1] for each in (first, *others))
    return on_host(lambda *parts: torch.cat(parts, dim=1), first, width, beside=others)
