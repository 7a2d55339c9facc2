"""The part of a layer that lets a token see earlier ones."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from gpu_worker.checkpoint.config import (
    AttentionConfig,
    DeltaNetConfig,
    LatentAttentionConfig,
    MixerConfig,
)
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kv_cache.spec import CacheSpec
from gpu_worker.layers.attention import Attention
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.delta_net import DeltaNet
from gpu_worker.layers.latent_attention import LatentAttention
from gpu_worker.layers.norm import NormedInput


class Mixer(Protocol):
    """It hands `x` to its first product or reads `x.tensor()`, and knows nothing of the MLP."""

    @property
    def cache_spec(self) -> CacheSpec:
        """What it keeps of past tokens, which decides the kind of `cache` that it is given."""

    def __call__(self, x: NormedInput, cache: Any, batch: ForwardBatch) -> Tensor:
        """[tokens, hidden] to the same, summed over the ranks. `batch` is its cache group's."""


# Each takes its module's name, and the config that a family gave for that layer.
MIXERS: dict[type[MixerConfig], Callable[[LayerBuilder, str, Any], Mixer]] = {
    AttentionConfig: Attention,
    DeltaNetConfig: DeltaNet,
    LatentAttentionConfig: LatentAttention,
}
