"""The keys with which DeepSeek and Qwen describe their experts. Other makers have taken them up.

The caller gives its own family's defaults in `raw`.
"""

from dataclasses import replace

from gpu_worker.checkpoint.config import (
    Json,
    MoEConfig,
    RouterConfig,
    SharedExpertConfig,
    count,
    number,
    size,
)
from gpu_worker.checkpoint.families.common import experts_of, layer_kinds, require
from octavo_core.errors import StartupError


def deepseek_experts(raw: Json) -> MoEConfig:
    """Sigmoid scores, a bias that balances the load, groups, and experts that all tokens share."""
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    moe = experts_of({"num_local_experts": raw["n_routed_experts"], **raw})
    groups, top_groups = size(raw, "n_group", 1), size(raw, "topk_group", 1)
    members, rest = divmod(moe.count, groups)
    if rest or top_groups > groups or moe.top_k > members * top_groups or members < min(2, groups):
        raise StartupError(
            f"config.json's n_group and topk_group cannot work: they pick {moe.top_k} experts "
            f"from {top_groups} of {groups} groups, which must be equal parts of {moe.count} "
            f"experts and hold two or more each."
        )
    width, shared = size(raw, "moe_intermediate_size"), count(raw, "n_shared_experts")
    return replace(
        moe,
        intermediate_size=width,
        layers=frozenset(range(count(raw, "first_k_dense_replace"), len(moe.layers))),
        renormalize=bool(raw.get("norm_topk_prob")),
        router=RouterConfig(
            float32=True,
            sigmoid=True,
            choice_bias="gate.e_score_correction_bias",
            groups=groups,
            top_groups=top_groups,
            scale=number(raw, "routed_scaling_factor", 1.0),
        ),
        shared=shared_experts("shared_experts", shared * width),
    )


def qwen_experts(raw: Json, shared: bool = False) -> MoEConfig:
    """Softmax scores, and if `shared` then one more expert behind a gate of its own."""
    moe = experts_of({"num_local_experts": raw["num_experts"], **raw})
    every, dense = size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    moe = replace(
        moe,
        intermediate_size=size(raw, "moe_intermediate_size", 768),
        layers=frozenset(range(every - 1, len(moe.layers), every)) - frozenset(dense),
        renormalize=bool(raw.get("norm_topk_prob")),
    )
    if not shared:
        return moe
    width = count(raw, "shared_expert_intermediate_size")
    return replace(moe, shared=shared_experts("shared_expert", width, "shared_expert_gate"))


def shared_experts(module: str, width: int, gate: str | None = None) -> SharedExpertConfig | None:
    """Several shared experts are stored as one wider MLP."""
    return SharedExpertConfig(module=module, intermediate_size=width, gate=gate) if width else None


def sparse_layers(raw: Json, layers: int) -> frozenset[int]:
    """Those that have experts, by `mlp_layer_types`."""
    kinds = layer_kinds(raw, "mlp_layer_types", ("dense", "sparse"), layers)
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sparse")


def mtp_layers(raw: Json) -> int:
    """How many multi-token heads follow the last layer. transformers assumes one."""
    key = "num_mtp_layers" if "num_mtp_layers" in raw else "num_nextn_predict_layers"
    return count({key: 1, **raw}, key)
