"""`--kv-cache-dtype fp8`: turns a layer's cache into one of float8, with the checkpoint's scales.

A tool that calibrates a model for such a cache stores two scales beside each attention layer, or
two for each of its KV heads. Without them the scale is 1. That costs a float little: its relative
error is the same all over its range, so a scale only has to keep the largest element inside it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gpu_worker.checkpoint.checkpoint import Checkpoint
from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kv_cache.spec import CacheSpec, KVCacheSpec, LatentCacheSpec
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

KV_DTYPES = {
    "auto": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# Under an attention module, as compressed-tensors, ModelOpt, vLLM and AutoFP8 name them.
KEY_SCALES = ("k_scale", "k_proj.k_scale", "attn.k_scale", "kv_scale")
VALUE_SCALES = ("v_scale", "v_proj.v_scale", "attn.v_scale", "kv_scale")
LARGE_KEY_BIAS = 64  # from here on, E4M3 rounds to multiples of 8 or more


def kv_dtype_of(settings: WorkerSettings) -> torch.dtype | None:
    """None if the cache has the model's own type."""
    return KV_DTYPES[settings.kv_cache_dtype]


@dataclass(frozen=True, slots=True)
class CacheStorage:
    """How one model's paged layers are stored. Recurrent state is never rounded."""

    dtype: torch.dtype | None = None  # None leaves every spec as it is
    reads_scales: bool = True  # not those that were calibrated for another type

    @staticmethod
    def of(checkpoint: Checkpoint | None, dtype: torch.dtype | None) -> "CacheStorage":
        return CacheStorage(dtype, not (checkpoint and checkpoint.foreign_kv_scales))

    def of_heads(
        self, spec: KVCacheSpec, weights: Weights, module: str, kv_heads: int, own: range
    ) -> KVCacheSpec:
        """The layer has `kv_heads`, of which this rank holds its `own`."""
        if self.dtype is None:
            return spec

        def by_head(leaves: Sequence[str]) -> tuple[float, ...]:
            scales = self._read(weights, module, leaves, kv_heads)
            return tuple(scales[head % len(scales)] for head in own)

        return replace(spec, dtype=self.dtype, scales=(by_head(KEY_SCALES), by_head(VALUE_SCALES)))

    def of_latents(self, spec: LatentCacheSpec, weights: Weights, module: str) -> LatentCacheSpec:
        """One vector is both key and value, so it takes the largest of their scales."""
        if self.dtype is None:
            return spec
        both = (self._read(weights, module, leaves) for leaves in (KEY_SCALES, VALUE_SCALES))
        scale = max(map(max, both))
        return replace(spec, dtype=self.dtype, scales=((scale,), (scale,)))

    def check_key_bias(self, weights: Weights, module: str) -> None:
        """A large bias hides what sets keys apart below the rounding, whatever the scale."""
        if self.dtype is None or (name := f"{module}.k_proj.bias") not in weights.names:
            return
        largest = float(weights.read_floats(name, weights.shape(name)).abs().max())
        if largest > LARGE_KEY_BIAS:
            logger.warning(
                "%s reaches %.0f, and float8 keeps little of keys with so large a bias. Compare "
                "the output with that under --kv-cache-dtype auto.",
                name,
                largest,
            )

    def _read(
        self, weights: Weights, module: str, leaves: Sequence[str], kv_heads: int | None = None
    ) -> list[float]:
        """One scale, or one for each head. Without `kv_heads`, any number will do."""
        stored = [name for leaf in leaves if (name := f"{module}.{leaf}") in weights.names]
        if not (stored and self.reads_scales):
            return [1.0]
        name = stored[0]
        scales = weights.read_floats(name, weights.shape(name)).float().flatten()
        if not len(scales) or (kv_heads and len(scales) not in (1, kv_heads)):
            raise StartupError(
                f"{name} holds {len(scales)} scales, and --kv-cache-dtype fp8 takes one for the "
                f"layer or one for each of its KV heads."
            )
        if len(bad := scales[~(scales.isfinite() & (scales > 0))]):
            raise StartupError(
                f"{name} holds {float(bad[0]):g}, and a scale of the KV cache must be finite and "
                f"above 0; calibrate the model again, or leave out --kv-cache-dtype."
            )
        return [float(each) for each in scales]


def log_storage(specs: Sequence[CacheSpec]) -> None:
    paged = [each for each in specs if isinstance(each, KVCacheSpec | LatentCacheSpec)]
    if scales := [{*each.scales[0], *each.scales[1]} for each in paged if each.scales]:
        logger.info(
            "The KV cache is %s. Its scale is 1 in %d of this rank's %d layers, and the "
            "checkpoint's in any others.",
            str(paged[0].dtype).removeprefix("torch."),
            scales.count({1.0}),
            len(scales),
        )
