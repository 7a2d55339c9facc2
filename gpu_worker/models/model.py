"""What the runner needs from a model, whoever wrote its layers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.kernels.forward_batch import ForwardBatch, SortedTokens
from gpu_worker.kv_cache.spec import CacheSpec, LayerCache


class ForwardOutput(NamedTuple):
    """What the LM head, the next stage, a drafter or a pooler reads. All are [tokens, hidden]."""

    hidden: Tensor  # after the final norm, on the last stage
    aux: tuple[Tensor, ...] = ()  # the residual stream as it enters each layer that was asked for

    def copy_of_first(self, tokens: int) -> "ForwardOutput":
        hidden, *aux = (each[:tokens].clone() for each in (self.hidden, *self.aux))
        return ForwardOutput(hidden, tuple(aux))

    def after(self, earlier: "ForwardOutput | None") -> "ForwardOutput":
        """With the `aux` of earlier stages ahead of its own."""
        return ForwardOutput(self.hidden, earlier.aux + self.aux) if earlier else self


class Model(Protocol):
    """One rank's part of a decoder. Ranks that share a layer must make the same calls."""

    layer_indices: range  # of the layers that it holds
    cache_specs: Sequence[CacheSpec]  # of those
    exchanges: Sequence[AllToAllExperts]  # that `forward` calls, in order
    first_stage: bool  # it holds the embedding
    last_stage: bool  # it holds the head
    hidden_size: int
    capturable: bool  # `forward` and `logits` may be recorded and replayed

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[LayerCache],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        """Run its layers, writing their caches.

        `hidden` is what the stage before returned. On the first stage it takes the place of the
        tokens' embeddings. Of `aux_layers`, which rise, it gives those that it holds.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn rows that the last stage returned into [rows, vocab] float32."""


class AdaptableModel(Model, Protocol):
    """One that was loaded with slots for LoRA. `forward` finds the adapters in its batch."""

    def logits(self, hidden: Tensor, adapters: SortedTokens | None = None) -> Tensor: ...
