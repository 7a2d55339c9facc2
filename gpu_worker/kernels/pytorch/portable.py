"""`Ops` in plain PyTorch on any device: the last resort of a GPU whose kernels fail their check.

It is slow, and it waits for the device, so it cannot be captured in a graph.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.moe import PLAIN, ExpertOptions
from gpu_worker.kernels.ops import AttentionSpec, Experts, KVCache, Linear
from gpu_worker.kernels.pytorch.common import CommonOps, widened
from gpu_worker.kernels.pytorch.delta_net import delta_net
from gpu_worker.kernels.pytorch.latent import latent_attention
from gpu_worker.kernels.pytorch.lora import TorchLoRAOps
from gpu_worker.kernels.pytorch.prefill import prefill_attention
from gpu_worker.kernels.pytorch.step import TorchStepOps


class PortableOps(CommonOps, TorchStepOps, TorchLoRAOps):
    name = "PyTorch"
    rms_norm = staticmethod(reference.rms_norm)
    sum_squares = staticmethod(reference.sum_squares)
    act_and_mul = staticmethod(reference.act_and_mul)
    rope_and_store = staticmethod(reference.rope_and_store)
    attend_two_way = staticmethod(reference.attend_two_way)
    store = staticmethod(reference.store)
    route = staticmethod(reference.route)
    latent_rope_and_store = staticmethod(reference.latent_rope_and_store)
    latent_attention = staticmethod(latent_attention)
    delta_net = staticmethod(delta_net)
    sample = staticmethod(reference.sample)

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, wide: bool = False
    ) -> Linear:
        product = partial(F.linear, weight=weight, bias=bias)
        return widened(product, weight) if wide else product

    def prepare_experts(
        self, gate_up: Tensor, down: Tensor, first_expert: int = 0, options: ExpertOptions = PLAIN
    ) -> Experts:
        return partial(
            reference.experts,
            gate_up=gate_up,
            down=down,
            first_expert=first_expert,
            options=options,
        )

    def attention(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        """Every request as a prompt chunk. The reference holds all a long one's scores."""

        def as_chunks() -> ForwardBatch:
            lens = tuple(batch.query_start_loc.diff().tolist())
            return replace(batch, num_decodes=0, decode_tokens=0, prefill_lens=lens)

        with torch.device(queries.device):
            chunks = batch.once("as chunks", as_chunks)
            return torch.cat(prefill_attention(queries, cache, chunks, spec))
