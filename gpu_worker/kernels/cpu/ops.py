"""`Ops` for a CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import Experts, KVCache, Linear


class TorchOps:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        shape = (2, kv_heads, blocks, block_size, head_dim)
        return KVCache(*torch.empty(shape, dtype=dtype, device=self._device))

    def prepare_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def prepare_experts(self, gate_up: Tensor, down: Tensor, first_expert: int = 0) -> Experts:
        return partial(reference.experts, gate_up=gate_up, down=down, first_expert=first_expert)

    rms_norm = staticmethod(reference.rms_norm)
    gated_silu = staticmethod(reference.gated_silu)
    rope_and_store = staticmethod(reference.rope_and_store)
    store = staticmethod(reference.store)
    attention = staticmethod(reference.attention)
    sample = staticmethod(reference.sample)
