"""`Ops` for a CPU, in PyTorch alone."""

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.moe import PLAIN, ExpertOptions
from gpu_worker.kernels.ops import AttentionSpec, Experts, KVCache, Linear
from gpu_worker.kernels.pytorch import layers, linear, sampling
from gpu_worker.kernels.pytorch.common import CommonOps, widened
from gpu_worker.kernels.pytorch.decode import decode_attention
from gpu_worker.kernels.pytorch.delta_net import delta_net
from gpu_worker.kernels.pytorch.experts import GroupedExperts
from gpu_worker.kernels.pytorch.latent import latent_attention
from gpu_worker.kernels.pytorch.lora import TorchLoRAOps
from gpu_worker.kernels.pytorch.prefill import prefill_attention
from gpu_worker.kernels.pytorch.step import TorchStepOps


class TorchOps(CommonOps, TorchStepOps, TorchLoRAOps):
    name = "PyTorch"
    rms_norm = staticmethod(layers.rms_norm)
    sum_squares = staticmethod(reference.sum_squares)
    act_and_mul = staticmethod(layers.act_and_mul)
    rope_and_store = staticmethod(layers.rope_and_store)
    store = staticmethod(layers.store)
    route = staticmethod(reference.route)
    latent_rope_and_store = staticmethod(reference.latent_rope_and_store)
    latent_attention = staticmethod(latent_attention)
    delta_net = staticmethod(delta_net)
    sample = staticmethod(sampling.sample)

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, wide: bool = False
    ) -> Linear:
        product = linear.prepare_linear(weight, bias)
        return widened(product, weight) if wide else product

    def prepare_experts(
        self, gate_up: Tensor, down: Tensor, first_expert: int = 0, options: ExpertOptions = PLAIN
    ) -> Experts:
        return GroupedExperts(gate_up, down, first_expert, options)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        pieces = []
        if batch.num_decodes:
            pieces += decode_attention(queries, cache, batch, spec)
        if batch.prefill_lens:
            pieces += prefill_attention(queries, cache, batch, spec)
        if padding := queries.shape[0] - batch.decode_tokens - sum(batch.prefill_lens):
            pieces.append(queries.new_zeros(padding, *queries.shape[1:]))
        return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)
