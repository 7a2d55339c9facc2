"""From the hidden states of packed prompts to one float32 vector for each."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpu_worker.checkpoint.pooling_config import DenseConfig, Mode, PoolingConfig
from gpu_worker.checkpoint.weights import DummyWeights, StoredWeights
from gpu_worker.platform.copies import Array, to_device

Layer = Callable[[Tensor], Tensor]

_MERGES: dict[Mode, Callable[[Tensor, Tensor], Tensor]] = {  # the other modes are sums
    "cls": lambda earlier, _: earlier,
    "lasttoken": lambda _, later: later,
    "max": torch.maximum,
}


class Pooler:
    """A prompt may come in chunks: `reduce` each, `merge` them in order, and `finish`."""

    def __init__(
        self, config: PoolingConfig, device: torch.device, head: Layer | None = None
    ) -> None:
        """`head` is the classifier among the model's own weights, if it has one."""
        self.modes = config.modes
        self.first_token_only = config.modes == ("cls",)
        self.reads_all = config.spec.reads_all_tokens
        self._layers: list[Layer] = [
            _Dense(layer, device) if isinstance(layer, DenseConfig) else functional.normalize
            for layer in config.layers
        ]
        self._layers += [head] if head else []
        self._width = config.spec.dimensions if head or not config.classifier else None

    def __call__(self, hidden: Tensor, lengths: Array) -> Tensor:
        """Of whole prompts. `hidden` is [tokens, hidden], and may end in padding."""
        return self.finish(self.reduce(hidden, lengths, np.zeros_like(lengths)), lengths)

    def reduce(self, hidden: Tensor, counts: Array, computed: Array) -> Tensor:
        """[chunks, modes, hidden], of chunks of `counts` tokens that follow `computed` others."""
        ends = np.cumsum(counts, dtype=np.int64)
        parts = [_reduce(mode, hidden, ends - counts, ends, computed) for mode in self.modes]
        return torch.stack(parts, dim=1)

    def merge(self, earlier: Tensor, later: Tensor) -> Tensor:
        """Two reductions of one prompt, each [modes, hidden]."""
        parts = zip(self.modes, earlier, later, strict=True)
        return torch.stack([_MERGES.get(mode, torch.add)(a, b) for mode, a, b in parts])

    def finish(self, reduced: Tensor, lengths: Array) -> Tensor:
        n = lengths.astype(np.float32)
        totals = {"mean": n, "mean_sqrt_len_tokens": np.sqrt(n), "weightedmean": n * (n + 1) / 2}
        if totals.keys() & set(self.modes):
            divisors = np.stack([totals.get(mode, np.ones_like(n)) for mode in self.modes], axis=1)
            reduced = reduced / to_device([divisors], reduced.device)[0].unsqueeze(2)
        return self.project(reduced.flatten(1))

    def project(self, vectors: Tensor) -> Tensor:
        """What follows the pooling."""
        vectors = vectors.float()
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors[:, : self._width]


def _reduce(mode: Mode, hidden: Tensor, starts: Array, ends: Array, computed: Array) -> Tensor:
    device, tokens = hidden.device, int(ends[-1])
    if mode in ("cls", "lasttoken"):
        [picks] = to_device([starts if mode == "cls" else ends - 1], device)
        return hidden.index_select(0, picks).float()
    indices, weights = np.arange(tokens), None
    if mode == "weightedmean":
        positions = indices + np.repeat(computed - starts, ends - starts)
        [weights] = to_device([(positions + 1).astype(np.float32)], device)
    picks, offsets = to_device([indices, starts], device)
    # Unlike `index_add_` on a GPU, it adds in the same order every time.
    how = "max" if mode == "max" else "sum"
    states = hidden[:tokens].float()
    return functional.embedding_bag(picks, states, offsets, mode=how, per_sample_weights=weights)


class _Dense:
    def __init__(self, config: DenseConfig, device: torch.device) -> None:
        place, shape = (device, torch.float32), (config.out_features, config.in_features)
        weights = StoredWeights([config.file], *place) if config.file else DummyWeights(*place)
        self._weight = weights.read("linear.weight", shape)
        self._bias = weights.read("linear.bias", shape[:1]) if config.bias else None
        self._activation: Layer = getattr(torch.nn, config.activation)()
        self._residual = config.residual
        resized = config.residual and config.in_features != config.out_features
        self._resize = weights.read("residual.weight", shape) if resized else None

    def __call__(self, x: Tensor) -> Tensor:
        out = self._activation(functional.linear(x, self._weight, self._bias))
        if not self._residual:
            return out
        return out + (x if self._resize is None else functional.linear(x, self._resize))
