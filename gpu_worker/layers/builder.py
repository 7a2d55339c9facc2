"""What every layer is built from."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import DecoderConfig, QueryScale, Rope
from gpu_worker.checkpoint.pooling_config import PoolingConfig
from gpu_worker.checkpoint.weights import Weights, is_harmless, unexpected_tensor
from gpu_worker.distributed.all_to_all import AllToAllExperts
from gpu_worker.distributed.group import Group
from gpu_worker.distributed.sharding import share, stage_layers
from gpu_worker.kernels.ops import Linear, Ops
from gpu_worker.kv_cache.float8 import CacheStorage
from gpu_worker.layers.rope import rope_table
from gpu_worker.lora.slots import AddLoRA, LoRASlots
from gpu_worker.quantization.method import LinearMethod, LinearSpec

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class LayerBuilder:
    config: DecoderConfig
    weights: Weights
    method: LinearMethod
    ops: Ops
    group: Group
    max_context: int
    exchanges: list[AllToAllExperts] = field(default_factory=list, init=False)  # built so far
    max_drafts: int = 0  # the most tokens that a layer with recurrent state may have to undo
    storage: CacheStorage = field(default_factory=CacheStorage)
    lora: LoRASlots | None = None
    pooling: PoolingConfig | None = None  # with it, there is no LM head
    _tables: dict[Rope | QueryScale, Tensor] = field(default_factory=dict, init=False)

    @property
    def stage_layers(self) -> range:
        return stage_layers(self.config, self.group.pp_size, self.group.pp_rank)

    def share(self, total: int) -> range:
        """This rank's part of a dimension that the tensor-parallel group splits."""
        return share(total, self.group.tp_size, self.group.tp_rank)

    def norm(self, name: str, width: int | None = None) -> Tensor:
        """What a norm multiplies by."""
        weight = self.weights.read(f"{name}.weight", (width or self.config.hidden_size,))
        # In 16 bits the sum would lose most of a small weight's digits.
        return weight.float() + 1 if self.config.norm_offset else weight

    def linear(self, spec: LinearSpec) -> Linear:
        return self.method.load_linear(spec, self.weights, self.ops)

    def adapt(self, spec: LinearSpec) -> AddLoRA | None:
        """What adds each token's adapter to that product, on a worker that serves adapters."""
        return self.lora.adapt(spec) if self.lora else None

    def cos_sin(self, rope: Rope) -> Tensor:
        """Rope's table, which layers with equal settings share."""
        if rope not in self._tables:
            self._tables[rope] = rope_table(rope, self.max_context).to(self.weights.device)
        return self._tables[rope]

    def query_scales(self, scale: QueryScale) -> Tensor:
        """[positions] float32. Longer queries keep the softmax sharp over a longer context."""
        if scale not in self._tables:
            periods = (torch.arange(self.max_context) // scale.period).float()
            self._tables[scale] = (1 + scale.beta * periods.log1p()).to(self.weights.device)
        return self._tables[scale]

    def refuse_unread(self, prefix: str) -> None:
        """A stored tensor that no layer asked for, such as a bias, would make the output wrong."""
        count = self.config.experts.count if self.config.experts else 0
        elsewhere = set(range(count)).difference(self.group.experts_of(count, self.group.dp_rank))
        for name in self.weights.names:
            if not name.startswith(prefix) or name in self.weights.used:
                continue
            expert = _EXPERT.search(name)
            if (expert and int(expert[1]) in elsewhere) or is_harmless(name):
                continue
            raise unexpected_tensor(name, self.config.model_type)
