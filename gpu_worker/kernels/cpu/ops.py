"""`Ops` for a CPU."""

import torch
from torch import Tensor

from gpu_worker.kernels.cpu import layers, linear, sampling
from gpu_worker.kernels.cpu.decode import decode_attention
from gpu_worker.kernels.cpu.experts import GroupedExperts
from gpu_worker.kernels.cpu.prefill import prefill_attention
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import Experts, KVCache


class TorchOps:
    prepare_linear = staticmethod(linear.prepare_linear)
    rms_norm = staticmethod(layers.rms_norm)
    silu_and_mul = staticmethod(layers.silu_and_mul)
    rope_and_store = staticmethod(layers.rope_and_store)
    store = staticmethod(layers.store)
    sample = staticmethod(sampling.sample)

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        # Left unwritten, the pool takes real memory only as its blocks come into use.
        return KVCache(torch.empty((2, kv_heads, blocks, block_size, head_dim), dtype=dtype))

    def prepare_experts(self, gate_up: Tensor, down: Tensor, first_expert: int = 0) -> Experts:
        return GroupedExperts(gate_up, down, first_expert)

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        pieces = []
        if batch.num_decodes:
            pieces += decode_attention(queries, cache, batch, scale, window, softcap)
        if batch.prefill_lens:
            pieces += prefill_attention(queries, cache, batch, scale, window, softcap)
        if padding := queries.shape[0] - batch.decode_tokens - sum(batch.prefill_lens):
            pieces.append(queries.new_zeros(padding, *queries.shape[1:]))
        return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)
