"""vLLM's ways of writing a value, and its flags that have other names here."""

import json
import re
from decimal import Decimal
from typing import Any

from octavo_core.errors import StartupError
from octavo_core.settings.flags import json_object
from octavo_core.settings.lora_modules import as_words
from octavo_core.settings.vllm.rules import Harmless, Lacking, Options, Unsupported, is_unset

_DTYPES = {"half": "float16", "float": "float32"}
_QUANTIZATIONS = {
    "auto-round": "gptq",
    "compressed_tensors": "compressed-tensors",
    "experts_int8": "int8",
    "fbgemm_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "moe_wna16": "gptq",
    "ptpc_fp8": "fp8",
}
_MTP_FAMILIES = ("deepseek", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5")
_DRAFTERS = {
    **{name: name for name in ("auto", "ngram", "draft_model", "mtp", "eagle3")},
    "ngram_gpu": "ngram",
    **{f"{family}_mtp": "mtp" for family in _MTP_FAMILIES},
}
_SPECULATIVE_KEYS = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}
# Other ways of reading the same safetensors files. A mistral repository has them as a rule.
_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")
_OFFLOADERS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_OFFLOADER_TUNING = ("block_size", "eviction_policy", "lazy_offload", "store_threshold")
_TIER_ADVICE = "use --kv-offloading-size and --kv-disk-path"


def count(value: Any) -> Any:
    """32k is 32,000 and 32K is 32,768. Anything else is left for the flag's own check."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgt])", str(value), re.IGNORECASE | re.ASCII)
    if not match:
        return value
    number, unit = match.groups()
    return int(Decimal(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower()))


def max_model_len(value: Any, _: Options) -> Options:
    return {} if str(value).lower() in ("auto", "-1") else {"max_model_len": count(value)}


def dtype(value: Any, _: Options) -> Options:
    name = str(value).removeprefix("torch.")
    return {"dtype": _DTYPES.get(name, name)}


def quantization(value: Any, _: Options) -> Options:
    """Several of vLLM's names differ only in the kernel that they ask for."""
    name = str(value).lower().removesuffix("_marlin").removeprefix("auto_")
    return {} if is_unset(value) else {"quantization": _QUANTIZATIONS.get(name, name)}


def kv_cache_dtype(value: Any, _: Options) -> Options | Harmless | Lacking:
    if value in ("auto", "fp8", "fp8_e4m3", "fp8_e5m2"):
        return {"kv_cache_dtype": value}
    if value in ("bfloat16", "float16"):
        return Harmless("the KV cache has the type of --dtype")
    return Lacking(f"a KV cache in {value}", "it takes auto, fp8, fp8_e4m3 or fp8_e5m2")


def kv_offloading_backend(value: Any, given: Options) -> Harmless | Lacking:
    if is_unset(given.get("kv_offloading_size")):
        return Harmless("it applies only with --kv-offloading-size")
    advice = "leave the flag out for Octavo's own, and see --kv-disk-path"
    return Lacking(f"KV offloading by {value}", advice, unless=("native",))


def kv_transfer_config(value: Any, _: Options) -> Options | Lacking:
    """Only offloading to host memory carries over. Other connectors talk to what is not here."""
    config = {} if is_unset(value) else json_object("--kv-transfer-config", value)
    if (connector := config.get("kv_connector")) not in _OFFLOADERS:
        advice = (
            f"for tiers, {_TIER_ADVICE}; to prefill apart, --prefill-replicas, or --role on the "
            "workers of one scheduler"
        )
        return Lacking(f"the KV connector {connector}", advice) if connector else {}
    extra = json_object("kv_connector_extra_config", config.get("kv_connector_extra_config") or {})
    size = count(extra.pop("cpu_bytes_to_use", None))
    for key, each in extra.items():
        if key not in _OFFLOADER_TUNING and (key, each) != ("spec_name", "CPUOffloadingSpec"):
            return Lacking(f"the setting {key} of KV offloading", _TIER_ADVICE)
    try:
        return {"kv_offloading_size": float(size) / 2**30}
    except (TypeError, ValueError, OverflowError):
        return Lacking("KV offloading with no number of cpu_bytes_to_use", _TIER_ADVICE)


def limit_mm_per_prompt(value: Any, _: Options) -> Options:
    """Earlier releases wrote image=4,video=0."""
    if re.fullmatch(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*", str(value), re.ASCII):
        value = {name: int(most) for name, most in re.findall(r"(\w+)=(\d+)", value)}
    return {"limit_mm_per_prompt": value}


def load_format(value: Any, _: Options) -> Options | Harmless | Lacking:
    if value in ("auto", "safetensors", "gguf", "dummy"):
        return {"load_format": value}
    if value in _READERS:
        return Harmless("Octavo reads transformers' safetensors files with its own reader")
    return Lacking(f"weights in the form {value}", "it takes auto, safetensors, gguf or dummy")


def served_model_name(value: Any, _: Options) -> Options:
    names = [value] if isinstance(value, str) else list(dict.fromkeys(value))
    aliases = {"served_model_alias": tuple(names[1:])} if names[1:] else {}
    return {"served_model_name": names[0], **aliases} if names else {}


def lora_modules(value: Any, _: Options) -> Options:
    return {"lora_modules": as_words(value if isinstance(value, list | tuple) else [value])}


def allowed_origins(value: Any, _: Options) -> Options:
    """Each value is one origin, or a JSON list of them."""
    origins: list[str] = []
    for each in [value] if isinstance(value, str) else value:
        try:
            origins += json.loads(each) if each.startswith("[") else [each]
        except (ValueError, RecursionError) as error:
            raise StartupError(
                f"--allowed-origins holds a list that is not JSON ({error})."
            ) from None
    return {"allowed_origins": origins}


def spec_method(value: Any, _: Options) -> Options:
    if str(value) not in _DRAFTERS:
        advice = "it drafts with ngram, draft_model, mtp or eagle3"
        raise Unsupported(f"drafting with {value}", advice)
    return {"spec_method": _DRAFTERS[value]}


def speculative_config(value: Any, given: Options) -> Options:
    """Its other keys tune the drafter, and no drafter changes a reply."""
    entries = json_object("--speculative-config", value).items()
    config = {key: each for key, each in entries if each is not None}
    options = {ours: config[key] for key, ours in _SPECULATIVE_KEYS.items() if key in config}
    if options.get("spec_model") in ("ngram", "[ngram]"):
        del options["spec_model"]
        options.setdefault("spec_method", "ngram")
    if config and not options.keys() & {"spec_method", "spec_model"}:
        options["spec_method"] = "mtp"
    if not is_unset(config.get("revision")):
        raise Unsupported("a revision of the draft model", "give its folder as the model")
    if "spec_method" in options:
        options |= spec_method(options["spec_method"], given)
    return options


def structured_outputs_config(value: Any, _: Options) -> Harmless:
    config = json_object("--structured-outputs-config", value)
    for key, each in config.items():
        if key not in ("backend", "disable_fallback") and not is_unset(each):
            advice = "give --reasoning-parser by itself" if key == "reasoning_parser" else ""
            raise Unsupported(f"the setting {key} of structured outputs", advice)
    return Harmless("llguidance enforces every grammar")


def rope_scaling(value: Any, _: Options) -> Options:
    return {"hf_overrides": {"rope_scaling": json_object("--rope-scaling", value)}}


def rope_theta(value: Any, _: Options) -> Options:
    try:
        return {"hf_overrides": {"rope_theta": float(value)}}
    except (TypeError, ValueError):
        raise StartupError(f"--rope-theta must be a number, not {value!r}.") from None
