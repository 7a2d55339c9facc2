"""`Ops` for a GPU. Kernels launch on the calling thread's current CUDA device and stream."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu import activations, layers, sampling
from gpu_worker.kernels.gpu.attention import attention
from gpu_worker.kernels.gpu.batch import apply_writes, build_batch
from gpu_worker.kernels.gpu.choices import Choices
from gpu_worker.kernels.gpu.choose import choose
from gpu_worker.kernels.gpu.delta_net import delta_net
from gpu_worker.kernels.gpu.encoder import encoder_attention
from gpu_worker.kernels.gpu.experts import TritonExperts
from gpu_worker.kernels.gpu.latent_attention import latent_attention
from gpu_worker.kernels.gpu.latent_store import latent_rope_and_store
from gpu_worker.kernels.gpu.linear import TritonLinear
from gpu_worker.kernels.gpu.lora import TritonLoRAOps
from gpu_worker.kernels.gpu.ngram import draft_ngrams
from gpu_worker.kernels.gpu.packing import pack_experts
from gpu_worker.kernels.gpu.quantized_linear import QuantizedTable, Scratch, prepare_parts
from gpu_worker.kernels.gpu.routing import route
from gpu_worker.kernels.gpu.tiles import dense
from gpu_worker.kernels.moe import PLAIN, ExpertOptions
from gpu_worker.kernels.ops import AttentionSpec, Experts, KVCache, Linear, Table
from gpu_worker.kernels.pytorch.common import CommonOps
from gpu_worker.kernels.quantized import Part, QuantizedMatrix
from gpu_worker.kernels.state_cache import StateCache


class TritonOps(TritonLoRAOps, CommonOps):
    sum_squares = staticmethod(layers.sum_squares)
    soft_cap = staticmethod(activations.soft_cap)
    route = staticmethod(route)
    latent_rope_and_store = staticmethod(latent_rope_and_store)
    encoder_attention = staticmethod(encoder_attention)
    sample = staticmethod(sampling.sample)
    apply_writes = staticmethod(apply_writes)
    draft_ngrams = staticmethod(draft_ngrams)
    build_batch = staticmethod(build_batch)
    choose = staticmethod(choose)

    def __init__(self, processors: int, pipelined: bool = True, capability: int = 80) -> None:
        """`processors` is how many streaming multiprocessors the device has.

        Unless `pipelined`, loops do not load ahead, which is the compiler's most intricate work.
        `capability` is 90 for compute capability 9.0; code for a lower one runs on a higher too.
        """
        self.name = "Triton" if pipelined else "Triton without pipelining"
        self.choices = Choices(processors, pipelined, capability)
        self._scratch = Scratch()
        self.rms_norm = partial(layers.rms_norm, choices=self.choices)
        self.act_and_mul = partial(activations.act_and_mul, choices=self.choices)
        self.rope_and_store = partial(layers.rope_and_store, choices=self.choices)
        self.store = partial(layers.store, choices=self.choices)

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, wide: bool = False
    ) -> Linear:
        return TritonLinear(weight, bias, wide, self.choices)

    def prepare_experts(
        self, gate_up: Tensor, down: Tensor, first_expert: int = 0, options: ExpertOptions = PLAIN
    ) -> Experts:
        weights, pipelined = (dense(gate_up), dense(down)), self.choices.pipelined
        return TritonExperts(*weights, len(down), first_expert, options, pipelined)

    def prepare_quantized_linear(
        self, parts: Sequence[Part], dtype: torch.dtype, bias: Tensor | None, wide: bool
    ) -> Linear:
        return prepare_parts(parts, dtype, bias, wide, self.choices, self._scratch)

    def prepare_quantized_experts(
        self,
        experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]],
        count: int,
        dtype: torch.dtype,
        first_expert: int,
        options: ExpertOptions,
    ) -> Experts:
        weights = pack_experts(experts, count, self.choices.converts_float8)
        return TritonExperts(*weights, count, first_expert, options, self.choices.pipelined)

    def prepare_quantized_table(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> Table:
        return QuantizedTable(matrix, dtype, self.choices, self._scratch)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        return attention(queries, cache, batch, spec, self.choices)

    def latent_attention(
        self,
        absorbed: Tensor,
        rope_queries: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        return latent_attention(absorbed, rope_queries, cache, batch, scale, self.choices)

    def delta_net(
        self, x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch
    ) -> Tensor:
        return delta_net(x, net, cache, batch, self.choices)
