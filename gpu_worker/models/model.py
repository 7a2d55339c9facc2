"""What the runner needs from a model, whoever wrote its layers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import KVCache


class Model(Protocol):
    """One rank's part of a decoder. Ranks that share a layer must make the same calls."""

    kv_shapes: Sequence[tuple[int, int]]  # (kv_heads, head_dim) of each layer that it holds
    first_stage: bool  # it holds the embedding
    last_stage: bool  # it holds the head
    hidden_size: int
    capturable: bool  # `forward` and `logits` may run inside a CUDA graph

    def forward(
        self, batch: ForwardBatch, caches: Sequence[KVCache], hidden: Tensor | None = None
    ) -> Tensor:
        """Run its layers, writing their KV, and return [tokens, hidden_size].

        `hidden` is what the stage before returned.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn rows that the last stage returned into [rows, vocab] float32."""
