"""MiniMax M2: sigmoid routing, and one norm over all heads' queries and another over their keys."""

from dataclasses import replace

from gpu_worker.checkpoint.config import DecoderConfig, Json, RouterConfig, count, size
from gpu_worker.checkpoint.families.common import attention_of, decoder, experts_of, require

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def minimax_m2(raw: Json) -> DecoderConfig:
    require(
        raw,
        scoring_func="sigmoid",
        use_routing_bias=True,
        use_qk_norm=True,
        qk_norm_type="per_layer",
        shared_intermediate_size=0,
    )
    raw = {**_DEFAULTS, **raw}
    raw["num_local_experts"] = raw.get("num_experts") or raw["num_local_experts"]
    if raw.get("rotary_dim") is not None:  # as the published configs say it
        raw.setdefault("partial_rotary_factor", size(raw, "rotary_dim") / size(raw, "head_dim"))
    experts = replace(
        experts_of(raw),
        router=RouterConfig(float32=True, sigmoid=True, choice_bias="e_score_correction_bias"),
        module="block_sparse_moe",
        names=("w1", "w3", "w2"),
    )
    attention = replace(attention_of(raw, partial_rope=True), qk_norm="projection")
    heads = count(raw, "num_mtp_modules")
    return replace(decoder(raw, attention), experts=experts, mtp_layers=heads)
