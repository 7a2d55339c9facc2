"""`Ops` on a CPU. Each method allocates its result and launches one kernel of `csrc/`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.moe import PLAIN, ExpertOptions, RoutingSpec
from gpu_worker.kernels.native import latent
from gpu_worker.kernels.native.build import choose_instruction_set, load_library
from gpu_worker.kernels.native.cache import cache_fields, latent_cache_fields
from gpu_worker.kernels.native.delta_net import delta_net
from gpu_worker.kernels.native.encoder import NativeEncoderOps
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import (
    JoinedLinear,
    PackedExperts,
    PackedLinear,
    as_rows,
    pack,
)
from gpu_worker.kernels.native.lora import NativeLoRAOps
from gpu_worker.kernels.native.quantized import pack_part
from gpu_worker.kernels.native.step import NativeStepOps
from gpu_worker.kernels.native.structs import ACTIVATIONS, Fields
from gpu_worker.kernels.native.table import PackedTable
from gpu_worker.kernels.ops import (
    Activation,
    AttentionSpec,
    HeadNorm,
    KVCache,
    LatentRope,
    Parts,
    SamplingMetadata,
    Table,
)
from gpu_worker.kernels.pytorch.two_way import attend_two_way
from gpu_worker.kernels.quantized import Form, Part, QuantizedMatrix, round_matrix
from gpu_worker.kernels.state_cache import StateCache


class NativeOps(NativeStepOps, NativeLoRAOps, NativeEncoderOps):
    """For one instruction set, a row's result has the same bits in any batch, on any threads."""

    attend_two_way = staticmethod(attend_two_way)

    def __init__(self, launcher: Launcher, name: str = "native", int8: bool = False) -> None:
        self._int8 = int8
        self.name = name
        self.launcher = launcher
        self._launch, self._empty = launcher.launch, launcher.empty

    @staticmethod
    def build(threads: int, instruction_set: str | None = None) -> "NativeOps":
        """Raises `NativeUnavailable` if the kernels cannot be compiled or loaded."""
        chosen = instruction_set or choose_instruction_set()
        return NativeOps(Launcher(load_library(chosen), threads), f"native {chosen}")

    def rounding_weights(self) -> "NativeOps":
        """The same kernels, with linear layers rounded to 8 bits: half the bytes to read."""
        return NativeOps(self.launcher, self.name, int8=True)

    def view_cache(self, memory: Tensor, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        keys, values = memory.chunk(2, dim=1)
        return KVCache(
            torch.unflatten(keys, 1, (kv_heads, head_dim, block_size)).transpose(2, 3),
            torch.unflatten(values, 1, (kv_heads, block_size, head_dim)),
        )

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, wide: bool = False
    ) -> PackedLinear:
        packed = self._pack(weight)
        return PackedLinear(self.launcher, packed, bias, torch.float32 if wide else weight.dtype)

    def prepare_table(self, table: Tensor, dtype: torch.dtype) -> Table:
        return PackedTable(self.launcher, self._pack(table), dtype)

    def _pack(self, weight: Tensor) -> Fields:
        if not self._int8:
            return pack(self.launcher, weight)
        return pack_part(self.launcher, round_matrix(weight, Form(element="int8"), weight.device))

    def prepare_experts(
        self, gate_up: Tensor, down: Tensor, first_expert: int = 0, options: ExpertOptions = PLAIN
    ) -> PackedExperts:
        return PackedExperts(
            self.launcher,
            [pack(self.launcher, each) for each in gate_up],
            [pack(self.launcher, each) for each in down],
            first_expert,
            options,
        )

    def prepare_quantized_linear(
        self, parts: Sequence[Part], dtype: torch.dtype, bias: Tensor | None, wide: bool
    ) -> JoinedLinear:
        inputs = parts[0].shape[1] if isinstance(parts[0], Tensor) else parts[0].inputs
        packed = [pack_part(self.launcher, part) for part in parts]
        return JoinedLinear(self.launcher, packed, inputs, bias, torch.float32 if wide else dtype)

    def prepare_quantized_experts(
        self,
        experts: Iterable[tuple[QuantizedMatrix, QuantizedMatrix]],
        count: int,
        dtype: torch.dtype,
        first_expert: int,
        options: ExpertOptions,
    ) -> PackedExperts:
        packed = [[pack_part(self.launcher, matrix) for matrix in pair] for pair in experts]
        gate_up, down = [pair[0] for pair in packed], [pair[1] for pair in packed]
        return PackedExperts(self.launcher, gate_up, down, first_expert, options)

    def prepare_quantized_table(self, matrix: QuantizedMatrix, dtype: torch.dtype) -> Table:
        return PackedTable(self.launcher, pack_part(self.launcher, matrix), dtype)

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        spec.check(logits.shape[1])
        ids = self._empty(len(logits), spec.top_k, torch.int32)
        weights = self._empty(len(logits), spec.top_k, torch.float32)
        settings = {name: getattr(spec, name) for name in spec.__dataclass_fields__}
        self._launch(
            "route", len(ids), logits=as_rows(logits), ids=ids, weights=weights, **settings
        )
        return ids, weights

    def embed(self, table: Tensor, token_ids: Tensor, first: int | None = None) -> Tensor:
        out, ids = self._empty(len(token_ids), table.shape[1], table.dtype), token_ids.int()
        self._launch(
            "embed", len(out), table=table, first=first or 0, count=len(table), ids=ids, out=out
        )
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._launch("scale_add", len(x), x=x, factor=factor, y=None, out=x)
        return x

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self._launch("soft_cap", len(x), x=x, cap=cap)
        return x

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = self._empty(len(x), x.shape[1], x.dtype)
        self._launch("scale_add", len(x), x=as_rows(x), factor=1, y=as_rows(y), out=out)
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if x.shape[1] % len(weight):
            raise ValueError(f"A norm of {len(weight)} does not divide a row of {x.shape[1]}")
        x, out = as_rows(x), self._empty(len(x), x.shape[1], x.dtype)
        total = x if residual is None else self._empty(len(x), x.shape[1], x.dtype)
        self._launch(
            "rms_norm", len(x), x=x, residual=residual, weight=weight, eps=eps, total=total, out=out
        )
        return out, total

    def sum_squares(
        self, x: Tensor, widths: tuple[int, int], factors: tuple[float, float]
    ) -> Tensor:
        first, second = as_rows(x)[:, : sum(widths)].split_with_sizes(widths, dim=1)
        sums = self._empty(len(x), 2, torch.float32)
        scaling = {"first_factor": factors[0], "second_factor": factors[1]}
        self._launch("sum_squares", len(x), first=first, second=second, sums=sums, **scaling)
        return sums

    def act_and_mul(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        out, kind = self._empty(len(x), x.shape[1], x.dtype), ACTIVATIONS.index(activation)
        self._launch(
            "act_and_mul", len(x), gate=as_rows(gate), x=as_rows(x), activation=kind, out=out
        )
        return out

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
        qkv, (_, kv_heads, _, key_dim) = as_rows(qkv), cache.keys.shape
        widths = [
            kv_heads * key_dim * ("k" in parts),
            kv_heads * cache.values.shape[3] * ("v" in parts),
        ]
        queries, keys, values = qkv.split_with_sizes([qkv.shape[1] - sum(widths), *widths], dim=1)
        self._launch(
            "rope_and_store",
            len(qkv),
            queries=queries,
            cos_sin=cos_sin,
            apart=(key_dim if spread else cos_sin.shape[1]) // 2,
            query_norm=norm.query_weight if norm else None,
            key_norm=norm.key_weight if norm else None,
            norms_values=norm.values if norm else False,
            eps=norm.eps if norm else 0,
            mean_squares=norm.mean_squares if norm else None,
            query_scales=query_scales,
            positions=batch.positions,
            store=_store_fields(keys, values if "v" in parts else keys, cache, batch),
        )
        return torch.unflatten(queries, 1, (-1, key_dim))

    def store(self, keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> None:
        fields = _store_fields(as_rows(keys), as_rows(values), cache, batch)
        self._launch("store", len(keys), **fields)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        return self._attend(queries, None, cache_fields(cache, queries.dtype), batch, spec)

    def prepare_head_linear(self, weight: Tensor) -> latent.PackedHeadLinear:
        packed = [pack(self.launcher, each) for each in weight]
        return latent.PackedHeadLinear(self.launcher, packed, weight.dtype)

    def latent_rope_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        rope: LatentRope,
        cache: KVCache,
        batch: ForwardBatch,
    ) -> Tensor:
        return latent.rope_and_store(self.launcher, queries, compressed, rope, cache, batch)

    def latent_attention(
        self,
        absorbed: Tensor,
        rope_queries: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        fields = latent_cache_fields(cache, absorbed.dtype, absorbed.shape[1])
        return self._attend(absorbed, as_rows(rope_queries), fields, batch, AttentionSpec(scale))

    def _attend(
        self,
        queries: Tensor,
        rope_queries: Tensor | None,
        cache: Fields,
        batch: ForwardBatch,
        spec: AttentionSpec,
    ) -> Tensor:
        (tokens, heads, _), value_dim = queries.shape, cache["value_dim"]
        out = self._empty(tokens, heads * value_dim, queries.dtype)
        self._launch(
            "attention",
            tokens,
            queries=as_rows(queries),
            rope_queries=rope_queries,
            cache=cache,
            requests=len(batch.seq_lens),
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_tables=batch.block_tables,
            block_table_stride=batch.block_tables.stride(0),
            scale=spec.scale,
            window=spec.window or 0,
            softcap=spec.softcap or 0,
            sinks=spec.sinks,
            out=out,
        )
        return torch.unflatten(out, 1, (heads, value_dim))

    def delta_net(
        self, x: Tensor, net: DeltaNetWeights, cache: StateCache, batch: ForwardBatch
    ) -> Tensor:
        return delta_net(self.launcher, x, net, cache, batch)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        token_ids = torch.empty(len(logits), dtype=torch.int32)
        self._launch("sample", len(logits), **_sample_fields(logits, metadata, token_ids))
        return token_ids

    def cutoffs(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """The lowest logit that `sample` would keep in each row."""
        lowest = torch.empty(len(logits), dtype=torch.float32)
        fields = _sample_fields(logits, metadata, None)
        self._launch("cutoffs", len(logits), sample=fields, lowest=lowest)
        return lowest


def _store_fields(keys: Tensor, values: Tensor, cache: KVCache, batch: ForwardBatch) -> Fields:
    fields = cache_fields(cache, keys.dtype)
    return {"keys": keys, "values": values, "cache": fields, "slot_mapping": batch.slot_mapping}


def _sample_fields(logits: Tensor, metadata: SamplingMetadata, token_ids: Tensor | None) -> Fields:
    names = ("temperatures", "top_ks", "top_ps", "min_ps", "seeds", "choices")
    settings = {name: getattr(metadata, name).contiguous() for name in names}
    return {
        "logits": as_rows(logits.float()),
        "settings": settings,
        "positions": metadata.positions.contiguous(),
        "token_ids": token_ids,
    }
