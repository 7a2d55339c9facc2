"""The operations that models and the sampler are written in, whatever the device.

`TritonOps` or `PortableOps` runs them on a GPU, and `NativeOps` or `TorchOps` on a CPU.
`reference.py` says in a few lines what each one computes, and every backend is checked against it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import DeltaNetWeights
from gpu_worker.kernels.encoder import EncoderOps
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.lora import LoRAOps
from gpu_worker.kernels.moe import PLAIN, ExpertOptions, RoutingSpec
from gpu_worker.kernels.quantized import Part, QuantizedMatrix
from gpu_worker.kernels.state_cache import StateCache
from gpu_worker.kernels.step import StepOps

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
# What a layer projects. Without values, its keys serve as values too, as they are before their norm
# and rope. With queries alone, it reads what another layer has stored.
Parts = Literal["qkv", "qk", "q"]


@dataclass(frozen=True, slots=True, eq=False)
class KVCache:
    """One layer's keys and values: strided views of its part of every block in the pool.

    A slot that has not been written may hold anything, NaN included.
    """

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: Tensor  # the same
    group: int = 0  # the cache group whose block tables lead to this layer's blocks
    # [2, kv_heads] float32, of keys and of values, if they are float8: see `kv_float8.py`.
    scales: Tensor | None = None

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def block_size(self) -> int:
        return self.keys.shape[2]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    @property
    def block_stride(self) -> int:
        """From one block to the next, in units of `head_dim` elements."""
        return self.keys.stride(0) // self.head_dim


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own among them
    softcap: float | None = None  # scores are squashed to within this of zero
    # [heads] float32: one more score in each head's softmax, whose value is zero. It is neither
    # scaled nor capped, and lets a head attend to nothing.
    sinks: Tensor | None = None


@dataclass(frozen=True, slots=True, eq=False)
class HeadNorm:
    """An RMS norm over each query head and each key head, applied before rope."""

    query_weight: Tensor  # [head_dim]
    key_weight: Tensor | None  # [head_dim]; None only if the layer has no keys
    eps: float
    values: bool = False  # each value head is normed too, with no weight
    # [tokens, 2] float32, for a norm that spans all query heads and one that spans all key heads,
    # on every rank. The weights are then [heads * head_dim] and [kv_heads * head_dim].
    mean_squares: Tensor | None = None


@dataclass(frozen=True, slots=True, eq=False)
class LatentRope:
    """What latent attention does on the way to its cache: a norm of the latent, and rope."""

    norm_weight: Tensor  # [latent_dim]
    eps: float
    cos_sin: Tensor  # [positions, rope_dim] float32: cosines, then sines
    interleaved: bool  # neighbours turn together, and not the two halves


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SamplingMetadata:
    """How to draw one token from each row of logits. Every tensor is [rows].

    As in transformers, temperature applies first, then top-k, then top-p over what top-k left,
    then min-p. Tokens that tie with the last one kept are kept too.
    """

    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # int32; 0, or the vocabulary or more, is no limit
    top_ps: Tensor  # float32; 1 is no limit
    min_ps: Tensor  # float32; 0 is no limit
    # A token's noise is a pure function of these three and its id.
    seeds: Tensor  # int64
    choices: Tensor  # int32
    positions: Tensor  # int32: how many tokens of output come before this one

    # What the host knows. True is always correct; False skips work.
    any_random: bool = True  # some temperature is above 0
    any_truncated: bool = True  # some such row sets top-k, top-p or min-p


class Linear(Protocol):
    """A weight matrix in whatever form the device multiplies fastest."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs], in a new tensor of the weight's dtype."""


@runtime_checkable
class FusedLinear(Linear, Protocol):
    """A `Linear` that can take its neighbours into its own kernel. None has to."""

    def fuses(self, tokens: int, gated: bool) -> bool:
        """Whether `after_norm` takes this many tokens. It does where it is the faster way."""

    def after_norm(
        self,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> tuple[Tensor, Tensor]:
        """`rms_norm`, the product, and if gated `act_and_mul` of its halves. And `x + residual`."""


class Table(Protocol):
    """An embedding. One copy serves it and the LM head that is tied to it."""

    def embed(self, token_ids: Tensor, first: int | None = None) -> Tensor:
        """As `Ops.embed`, in the model's dtype."""

    @property
    def project(self) -> Linear:
        """[tokens, hidden] -> [tokens, rows] float32."""


class HeadLinear(Protocol):
    """A weight matrix for each head."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """[tokens, heads, inputs], whose heads may lie apart -> [tokens, heads, outputs]."""


class Experts(Protocol):
    """The gated MLPs of one mixture-of-experts layer that live on this rank."""

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, /) -> Tensor:
        """Each token's weighted sum over its chosen experts: [tokens, hidden].

        `ids` (integers) and `weights` (floats) are [tokens, top_k]. Ids count the experts of all
        ranks, and one that lives elsewhere adds nothing.
        """


class Ops(StepOps, LoRAOps, EncoderOps, Protocol):
    """On a GPU no operation waits for the device, so all can be captured in a CUDA graph.

    Kernels compile on first use, and never again for another size. To compile them all, run the
    model on one token, on two and on the longest prompt chunk, and sample with both flags set.
    """

    name: str  # for logs

    @property
    def launcher(self) -> Any:
        """The native `Launcher` that records a step, if all kernels go through one; else None."""

    def rounding_weights(self) -> "Ops":
        """The same kernels with linear layers in 8 bits, or as they are if it has no such form."""

    def view_cache(self, memory: Tensor, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        """Lay a layer's cache out in [blocks, 2 * kv_heads * block_size * head_dim] of the pool.

        The rows of `memory` lie any multiple of `head_dim` apart. The order in one is up to the
        backend.
        """

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, wide: bool = False
    ) -> Linear:
        """`weight` is [outputs, inputs]. It is left as it is, so it can also be an embedding.

        A `wide` product returns float32, whatever the weight's dtype. If that is float32, it takes
        inputs of any float type.
        """

    def prepare_experts(
        self, gate_up: Tensor, down: Tensor, first_expert: int = 0, options: ExpertOptions = PLAIN
    ) -> Experts:
        """The experts numbered from `first_expert`, each a gated MLP.

        `gate_up` is [experts, 2 * width, hidden], gates first; `down` is [experts, hidden, width].
        """

    def prepare_table(self, table: Tensor, dtype: torch.dtype) -> Table:
        """`table` is [rows, hidden], in the model's `dtype` or in a narrower one."""

    def prepare_quantized_linear(
        self, parts: Sequence[Part], dtype: torch.dtype, bias: Tensor | None, wide: bool
    ) -> Linear:
        """The parts' outputs side by side, for activations of `dtype`. The weights stay packed.

        Neighbours differ in form or order, or they would have been joined.
        """

    def prepare_quantized_experts(
        self,
        experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]],
        count: int,
        dtype: torch.dtype,
        first_expert: int,
        options: ExpertOptions,
    ) -> Experts:
        """Each expert's `gate_up` and `down`, read as they are asked for.

        All `gate_up`s have one form and size, and all `down`s one. A `gate_up` may have an order.
        """

    def prepare_quantized_table(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> Table:
        """`matrix` is [rows, hidden], and has no order."""

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their float32 weights, from [tokens, experts].

        The rows of `logits` may lie apart. Whatever they hold, every id is that of an expert.
        """

    def embed(self, table: Tensor, token_ids: Tensor, first: int | None = None) -> Tensor:
        """Rows of a table. A shard holds the ids from `first` on, and gives zeros for others."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Multiply in place, and return `x`."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap) in place, and return `x`, which is contiguous."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum, in a new tensor."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. All are [tokens, hidden].

        A shorter weight norms each run of its length apart. Here and in every norm, a weight may be
        float32 whatever the dtype of `x`, since 16 bits would round most of the w out of 1 + w.
        """

    def sum_squares(
        self, x: Tensor, widths: tuple[int, int], factors: tuple[float, float]
    ) -> Tensor:
        """[tokens, 2] float32: over each of the first two runs of columns, times its factor."""

    def act_and_mul(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """activation(gate) * x, in a new tensor.

        Both are [tokens, width] with any stride between rows, or else `gate` is [tokens, 1].
        """

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        norm: HeadNorm | None = None,
        parts: Parts = "qkv",
        query_scales: Tensor | None = None,
        spread: bool = False,
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], or narrower as `parts` says. It has
        any stride between rows and may be overwritten. The result is [tokens, heads, head_dim].

        `cos_sin` is [positions, n] float32: n / 2 cosines, then as many sines. Each of a head's
        first n / 2 elements turns with the one n / 2 after it, or if `spread` with the one half a
        head after it. `query_scales` is [positions] float32.
        """

    def store(self, keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
        """Store keys and values unturned. Both are [tokens, kv_heads, head_dim], any strides."""

    def attention(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        """Causal paged attention over the cache, which already holds this step's keys and values.

        `queries` (any strides) and the result (contiguous) are [tokens, heads, head_dim]. A padding
        token's result is zero. A block table's columns behind the window are never followed.
        """

    def attend_two_way(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec, out: Tensor
    ) -> None:
        """In `attention`'s result, let each token of an image's piece see all the later ones too.

        A window bounds only how far back it sees. No step with images is recorded or captured.
        """

    def prepare_head_linear(self, weight: Tensor) -> HeadLinear:
        """`weight` is [heads, outputs, inputs], with any strides."""

    def latent_rope_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        rope: LatentRope,
        cache: KVCache,
        batch: ForwardBatch,
    ) -> Tensor:
        """Store each token's normed latent and rotated key, and return the rotated queries.

        `queries` are [tokens, heads, rope_dim] and `compressed` is [tokens, latent_dim + rope_dim].
        Both may be columns of a wider tensor. The cache is a `LatentCacheSpec`'s.
        """

    def latent_attention(
        self,
        absorbed: Tensor,
        rope_queries: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        """MLA: causal attention of all heads over one latent cache, which holds this step's tokens.

        A score is `absorbed` times a latent plus `rope_queries` times its rope key. The values are
        the latents, so the result is [tokens, heads, latent_dim] too. Padding gives zeros.
        """

    def delta_net(
        self, x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch
    ) -> Tensor:
        """A gated delta net between its two products, which takes each request's slot forward.

        `x` is [tokens, `net.shape.projections` side by side], and the result [tokens, outputs]. A
        padding token's result is zero. `pytorch/delta_net.py` is its reference.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """[rows, vocabulary] float32, left as it is -> [rows] int32.

        The result is always a valid token id. NaN and infinity win, so a row is broken (it holds
        one of them, or nothing but minus infinity) exactly when its token's logit is not finite.
        """
