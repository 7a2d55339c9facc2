"""Works out, from a GGUF file's keys, the config.json that its model had.

The keys leave out what llama.cpp has built in for an architecture, or learns from the tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.gguf.file import GGUFFile
from octavo_core.errors import StartupError

_REQUIRED: Any = object()
_DTYPES = {"F32": "float32", "F16": "float16"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_YARN_KEYS = {
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "mscale_all_dim": "yarn_log_multiplier",
}


class _Keys:
    """Those that begin with the architecture's name."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self._prefix = file, file.get("general.architecture")
        self.layers: int = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < self.layers <= len(file.tensors):
            raise StartupError(
                f"{file.path} is to have {self.layers} layers, and has {len(file.tensors)} tensors."
            )

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.file.get(f"{self._prefix}.{key}", default)) is _REQUIRED:
            raise StartupError(f"{self.file.path} lacks the key {self._prefix}.{key}.")
        return value

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def numbers(self, name: str) -> list[float]:
        if not (tensor := self.file.tensors.get(name)) or tensor.type.name != "F32":
            raise StartupError(f"{self.file.path} lacks {name}, as a tensor of type F32.")
        return list(self.file.read(tensor.start, tensor.bytes).view(np.float32).tolist())


def _decoder(keys: _Keys) -> dict[str, Any]:
    if not (table := keys.file.tensors.get("token_embd.weight")):
        raise StartupError(f"{keys.file.path} lacks token_embd.weight.")
    hidden, heads = keys("embedding_length"), keys("attention.head_count")
    head_dim = keys("attention.key_length", 0) or hidden // heads
    raw = {
        "dtype": _DTYPES.get(table.type.name, "bfloat16"),
        "vocab_size": table.shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.by_layer("feed_forward_length", None)[0],
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.by_layer("attention.head_count_kv", heads)[0],
        "head_dim": head_dim,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, head_dim),
        "tie_word_embeddings": not keys.has("output.weight"),
        "attention_bias": keys.has("blk.0.attn_output.bias"),
        "mlp_bias": keys.has("blk.0.ffn_down.bias"),
        "sliding_window": None,
        "is_causal": keys("attention.causal", True),
    }
    if experts := keys("expert_count", 0):
        raw |= {"num_experts": experts, "num_local_experts": experts}
        raw["num_experts_per_tok"] = keys("expert_used_count")
    return raw


def _rope(keys: _Keys, head_dim: int) -> dict[str, Any]:
    rope = {
        "rope_theta": keys("rope.freq_base", 1e4),
        "partial_rotary_factor": keys("rope.dimension_count", head_dim) / head_dim,
    }
    factor = keys("rope.scaling.factor", 0) or keys("rope.scale_linear", 0)
    kind = keys("rope.scaling.type", "linear" if factor else "none")
    trained = {"original_max_position_embeddings": keys("rope.scaling.original_context_length", 0)}
    if keys.has("rope_factors_long.weight"):
        sets = {f"{n}_factor": keys.numbers(f"rope_factors_{n}.weight") for n in ("short", "long")}
        scale = {"attention_factor": keys("rope.scaling.attn_factor", None)}
        return rope | {"rope_type": "longrope"} | trained | sets | scale
    if keys.has("rope_freqs.weight"):
        if kind != "none":
            raise StartupError(f"{keys.file.path} has both rope_freqs and {kind} rope scaling.")
        # Llama 3's scaling is stored worked out, as a divisor for each frequency. That is
        # LongRoPE with one set, and attention left as it is.
        factors = keys.numbers("rope_freqs.weight")
        sets = {"short_factor": factors, "long_factor": factors}
        return rope | {"rope_type": "longrope", "attention_factor": 1.0} | sets
    if kind == "yarn":
        given = {ours: keys(f"rope.scaling.{key}", None) for ours, key in _YARN_KEYS.items()}
        given = {key: value for key, value in given.items() if value is not None}
        # Below 1 it is vLLM's attn_factor, which has the same key, and which transformers ignores.
        if given.get("attention_factor", 1) < 1:
            del given["attention_factor"]
        return rope | {"rope_type": kind, "factor": factor, "mscale": 1.0} | trained | given
    return rope if kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _llama(keys: _Keys) -> Json:
    """Mistral is among these, less the window that its first release had."""
    return _decoder(keys) | {"model_type": "mixtral" if keys("expert_count", 0) else "llama"}


def _mistral3(keys: _Keys) -> Json:
    raw: dict[str, Any] = _decoder(keys) | {"model_type": "ministral3"}
    raw["rope_parameters"]["llama_4_scaling_beta"] = keys("attention.temperature_scale", 0)
    return raw


def _granite(keys: _Keys) -> Json:
    raw = _decoder(keys)
    if not keys("rope.scaling.finetuned", True):
        raise StartupError(f"{keys.file.path} is a Granite without rope, which is not supported.")
    return raw | {
        "model_type": "granitemoe" if keys("expert_count", 0) else "granite",
        "attention_multiplier": keys("attention.scale", 0) or raw["head_dim"] ** -0.5,
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale"),
    }


def _phi3(keys: _Keys) -> Json:
    raw = _decoder(keys)
    trained = keys("rope.scaling.original_context_length", raw["max_position_embeddings"])
    return raw | {
        "model_type": "phi3",
        "sliding_window": keys("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": trained,
    }


def _gpt_oss(keys: _Keys) -> Json:
    raw = _decoder(keys) | {"sliding_window": keys("attention.sliding_window")}
    raw["rope_parameters"].setdefault("truncate", False)  # older files do not say
    return raw | {"model_type": "gpt_oss", "layer_types": _layer_types(keys, 2)}


def _qwen(model_type: str) -> Callable[[_Keys], Json]:
    return lambda keys: _decoder(keys) | _qwen_experts(keys) | {"model_type": model_type}


def _qwen_experts(keys: _Keys) -> dict[str, Any]:
    if not keys("expert_count", 0):
        return {}
    dense = [n for n in range(keys.layers) if not keys.has(f"blk.{n}.ffn_gate_inp.weight")]
    return {
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys("expert_shared_feed_forward_length", 0),
        "norm_topk_prob": True,
        "mlp_only_layers": dense,
    }


def _qwen3_5(keys: _Keys) -> Json:
    value_heads, experts = keys("ssm.time_step_rank"), _qwen_experts(keys)
    recurrent = [keys.has(f"blk.{layer}.ssm_out.weight") for layer in range(keys.layers)]
    raw = _decoder(keys) | experts
    return raw | {
        "model_type": "qwen3_5_moe_text" if experts else "qwen3_5_text",
        "intermediate_size": raw["intermediate_size"] or raw.get("moe_intermediate_size"),
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys("ssm.inner_size") // value_heads,
    }


def _gemma(keys: _Keys, period: int, layers_of_27b: int = 0, window: int = 0) -> dict[str, Any]:
    """No key gives the scale of the scores, which differs only in the models of 27B."""
    raw, window = _decoder(keys), keys("attention.sliding_window", window)
    narrow = raw["hidden_size"] // raw["num_attention_heads"]
    return raw | {
        "query_pre_attn_scalar": narrow if keys.layers == layers_of_27b else raw["head_dim"],
        "sliding_window": window or None,
        "layer_types": _layer_types(keys, period if window else 1),
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _gemma2(keys: _Keys) -> Json:
    """Its first files give neither the window nor the caps."""
    usual = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    caps = {key: keys(key, cap) or None for key, cap in usual.items()}
    return _gemma(keys, 2, 46, window=4096) | caps | {"model_type": "gemma2"}


def _gemma3(keys: _Keys) -> Json:
    raw = _gemma(keys, 6, 62)
    ropes = {_SLIDING: {"rope_theta": keys("rope.freq_base_swa", 1e4)}}
    ropes[_FULL] = raw["rope_parameters"]
    return raw | {"model_type": "gemma3_text", "rope_parameters": ropes}


def _gemma4(keys: _Keys) -> Json:
    raw = _gemma(keys, 6)
    full = raw["layer_types"].index(_FULL)
    kv_heads = keys.by_layer("attention.head_count_kv")
    # The frequencies that stand still have a huge divisor.
    turning = np.array(keys.numbers("rope_freqs.weight")) == 1
    rope = {"rope_type": "proportional", "partial_rotary_factor": float(turning.mean())}
    shapes = {"head_dim": raw["head_dim"], "num_key_value_heads": kv_heads[full]}
    return raw | {
        "model_type": "gemma4_text",
        "rope_parameters": {
            _SLIDING: {"rope_theta": keys("rope.freq_base_swa", 1e4)},
            _FULL: rope | {"rope_theta": keys("rope.freq_base")},
        },
        "head_dim": keys("attention.key_length_swa"),
        "per_layer_config": {
            str(layer): shapes for layer, kind in enumerate(raw["layer_types"]) if kind == _FULL
        },
        "attention_k_eq_v": keys.has(f"blk.{full}.attn_k.weight")
        and not keys.has(f"blk.{full}.attn_v.weight"),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": raw["vocab_size"],
        "enable_moe_block": "num_experts" in raw,
        "top_k_experts": raw.get("num_experts_per_tok"),
        "moe_intermediate_size": keys("expert_feed_forward_length", None),
    }


def _layer_types(keys: _Keys, period: int) -> list[str]:
    """The file may list the layers that have a window, or give another period."""
    pattern = keys("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(keys.layers)]
    return [_SLIDING if slides else _FULL for slides in pattern]


class Architecture(NamedTuple):
    config: Callable[[_Keys], Json]
    pairs_neighbours: bool = False  # a head's rows of q and k are reordered for llama.cpp's rope


# By llama.cpp's names. With text alone, Qwen3-VL's three ropes are one.
ARCHITECTURES = {
    "gemma2": Architecture(_gemma2),
    "gemma3": Architecture(_gemma3),
    "gemma4": Architecture(_gemma4),
    "gpt-oss": Architecture(_gpt_oss),
    "granite": Architecture(_granite, pairs_neighbours=True),
    "granitemoe": Architecture(_granite, pairs_neighbours=True),
    "llama": Architecture(_llama, pairs_neighbours=True),
    "mistral3": Architecture(_mistral3, pairs_neighbours=True),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(_qwen("qwen2")),
    "qwen3": Architecture(_qwen("qwen3")),
    "qwen35": Architecture(_qwen3_5),
    "qwen35moe": Architecture(_qwen3_5),
    "qwen3moe": Architecture(_qwen("qwen3_moe")),
    "qwen3vl": Architecture(_qwen("qwen3")),
    "qwen3vlmoe": Architecture(_qwen("qwen3_moe")),
}


def architecture_of(file: GGUFFile) -> Architecture:
    name, kind = str(file.get("general.architecture")), file.get("general.type", "model")
    if kind != "model":
        raise StartupError(f"{file.path} is a GGUF file of type {kind!r}, and not a model.")
    if name not in ARCHITECTURES:
        raise StartupError(
            f"{file.path} has the architecture {name!r}, which is not read from GGUF; "
            f"{', '.join(ARCHITECTURES)} are."
        )
    if file.get(f"{name}.pooling_type"):
        raise StartupError(f"{file.path} is an embedding model, which is not read from GGUF.")
    if file.get("prism.hadamard.version"):
        raise StartupError(f"{file.path} has Hadamard-rotated weights, which are not supported.")
    return ARCHITECTURES[name]


def read_config(file: GGUFFile) -> Json:
    try:
        return architecture_of(file).config(_Keys(file))
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise StartupError(f"The keys of {file.path} are malformed ({error}).") from error


def read_sampling(file: GGUFFile) -> Json:
    """As generation_config.json had them."""
    given = {name: file.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    return {name: value for name, value in given.items() if value is not None}
