"""`Ops` for a GPU. Kernels launch on the calling thread's current CUDA device and stream."""

import torch
from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu import layers, sampling
from gpu_worker.kernels.gpu.attention import attention
from gpu_worker.kernels.gpu.experts import TritonExperts
from gpu_worker.kernels.gpu.linear import TritonLinear
from gpu_worker.kernels.ops import Experts, KVCache, Linear


class TritonOps:
    rms_norm = staticmethod(layers.rms_norm)
    silu_and_mul = staticmethod(layers.silu_and_mul)
    rope_and_store = staticmethod(layers.rope_and_store)
    store = staticmethod(layers.store)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device, processors: int) -> None:
        """`processors` is how many streaming multiprocessors the device has."""
        self._device = device
        self._processors = processors

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        shape = (2, kv_heads, blocks, block_size, head_dim)
        return KVCache(torch.empty(shape, dtype=dtype, device=self._device))

    def prepare_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return TritonLinear(weight, bias)

    def prepare_experts(self, gate_up: Tensor, down: Tensor, first_expert: int = 0) -> Experts:
        return TritonExperts(gate_up, down, first_expert)

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        return attention(queries, cache, batch, scale, window, softcap, self._processors)
