"""`Ops` put together from several backends, when one of them fails only some of its checks."""

from collections.abc import Mapping
from enum import Enum
from types import SimpleNamespace
from typing import cast

from gpu_worker.kernels.ops import Ops


class Kernel(Enum):
    """Methods of `Ops` that must come from one backend. Attention's share a layout of the cache."""

    LINEAR = ("prepare_linear", "prepare_table")
    EXPERTS = ("prepare_experts", "route")
    QUANTIZED_LINEAR = ("prepare_quantized_linear", "prepare_quantized_table")
    QUANTIZED_EXPERTS = ("prepare_quantized_experts",)
    EMBEDDING = ("embed", "scale", "add")
    NORM = ("rms_norm", "sum_squares")
    ACTIVATION = ("act_and_mul", "soft_cap")
    ATTENTION = ("view_cache", "rope_and_store", "store", "attention", "attend_two_way")
    LATENT_ATTENTION = ("prepare_head_linear", "latent_rope_and_store", "latent_attention")
    DELTA_NET = ("delta_net",)
    ENCODER = ("layer_norm", "gelu", "encoder_attention")
    LORA = ("lora_bytes", "pack_lora", "find_slots", "sort_by_slot", "add_lora")
    BATCH = ("apply_writes", "draft_ngrams", "build_batch")
    SAMPLING = ("sample", "choose")

    def __str__(self) -> str:
        return self.name.lower()


def mix_ops(backends: Mapping[Kernel, Ops]) -> Ops:
    first, *others = backends.values()
    if all(other is first for other in others):
        return first
    methods = {name: getattr(backends[kernel], name) for kernel in Kernel for name in kernel.value}
    mixed = SimpleNamespace(name="mixed", launcher=None, **methods)
    mixed.rounding_weights = lambda: mixed
    return cast(Ops, mixed)
