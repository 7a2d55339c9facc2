"""Flags of the worker. All of them also apply to `LLM`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from octavo_core.errors import StartupError
from octavo_core.settings.flags import Settings, flag, flag_name
from octavo_core.settings.lora_modules import as_words
from octavo_core.settings.pooler import PoolerOverrides, parse_pooler_config

# Only the first two do anything to floats. The others name what a checkpoint says of itself.
QUANTIZATIONS = ("int8", "fp8", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4", "gguf")
DEFAULT_KV_DISK_GIB = 16
MAX_TIER_GIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    served_model_name: str | None = flag(None, "Name that clients use; by default, MODEL.")
    served_model_alias: tuple[str, ...] = flag(
        (), "Another name that clients may use; replies carry the first. May be repeated."
    )
    revision: str | None = flag(None, "Branch, tag or commit of a model on the hub.")
    download_dir: str | None = flag(None, "Folder for the hub's files, in place of its cache.")
    tokenizer: str | None = flag(None, "Model or folder whose tokenizer replaces MODEL's.")
    tokenizer_revision: str | None = flag(None, "Branch, tag or commit of the tokenizer.")
    hf_overrides: Mapping[str, Any] | None = flag(
        None, "JSON object whose keys replace those of config.json."
    )
    runner: Literal["auto", "generate", "pooling"] = flag(
        "auto", "Whether the model generates, or embeds or reranks. auto goes by its files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = flag(
        "auto", "Make an embedder or a reranker of a model that was saved as something else."
    )
    pooler_config: Mapping[str, Any] | None = flag(
        None, "JSON object whose pooling_type, use_activation or dimensions replace the model's."
    )
    generation_config: str = flag(
        "auto",
        "Source of the sampling defaults: auto is the model's generation_config.json, vllm is "
        "none, and anything else is a folder that holds such a file.",
    )
    override_generation_config: Mapping[str, Any] | None = flag(
        None, "JSON object whose keys replace those of --generation-config."
    )
    chat_template: str | None = flag(
        None, "Jinja chat template, or a file that holds one, in place of the model's."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = flag(
        None, "JSON object of the chat template's variables, where a request does not set them."
    )
    device: str = flag("auto", "auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "Type of weights and activations. auto is float32 on a CPU and 16 bits on a GPU."
    )
    quantization: str | None = flag(
        None,
        "int8 or fp8 rounds a float checkpoint's weights as they load. A quantised checkpoint "
        "needs no flag.",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = flag(
        "auto", "Type of keys and values. auto is --dtype, and fp8 is fp8_e4m3: one byte each."
    )
    cpu_isa: Literal["auto", "amx", "avx512_bf16", "avx512", "avx2", "portable"] = flag(
        "auto", "Instruction set of the CPU kernels. auto is the best that the machine has."
    )
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = flag(
        "auto", "dummy makes random weights from a config.json alone."
    )
    max_model_len: int | None = flag(
        None, "Most tokens in a prompt and its output; by default, the most that fit.", least=2
    )
    max_num_seqs: int = flag(256, "Most requests in one step.", least=1)
    max_num_batched_tokens: int | None = flag(
        None,
        "Most tokens in one step; by default 8192 on a GPU and 512 on a CPU, or an encoder's "
        "--max-model-len if that is more.",
        least=1,
    )
    block_size: int = flag(16, "Tokens in a KV block, a power of two.", least=1, most=256)
    gpu_memory_utilization: float = flag(
        0.9, "Share of the GPU's memory for weights, activations and KV.", above=0, most=1
    )
    num_gpu_blocks_override: int | None = flag(
        None, "Blocks in the KV pool, on any device, in place of the measured size.", least=1
    )
    kv_offloading_size: float = flag(
        0.0,
        "GiB of host memory for KV that the pool evicts, for the whole replica; 0 is off.",
        least=0,
        most=MAX_TIER_GIB,
    )
    kv_disk_path: str | None = flag(
        None,
        "Folder for KV that the pool and host memory evict. It outlives a restart, and workers may "
        "share it.",
    )
    kv_disk_size: float | None = flag(
        None,
        f"GiB that each replica may keep in --kv-disk-path; by default {DEFAULT_KV_DISK_GIB}.",
        least=0.0001,
        most=MAX_TIER_GIB,
    )
    role: Literal["both", "prefill", "decode"] = flag(
        "both",
        "Routers send a long prompt to a prefill replica, and continue it on a decode replica. "
        "Either does the whole job if the other is missing.",
    )
    enforce_eager: bool = flag(
        False, "Replay no step: no CUDA graphs, and no recorded steps on a CPU."
    )
    kernel_check: Literal["step-down", "strict", "off"] = flag(
        "step-down",
        "When a kernel fails its check at start: use a simpler one, or refuse to start. off skips "
        "the check, and the timing of GPU kernels.",
    )
    spec_method: Literal["auto", "ngram", "draft_model", "mtp", "eagle3"] = flag(
        "auto",
        "How to draft tokens. mtp is the model's own multi-token head. auto drafts only if "
        "--spec-model is given.",
    )
    spec_model: str | None = flag(
        None, "Small model with the same tokenizer, or EAGLE-3 head, that drafts."
    )
    spec_quantization: Literal["auto", "none"] = flag(
        "auto",
        "auto rounds a draft model's or head's weights to 8 bits on the native CPU kernels, which "
        "changes no output.",
    )
    spec_tokens: int = flag(
        7, "Most tokens to draft for one request in one step; 0 is off.", least=0, most=15
    )
    language_model_only: bool = flag(False, "Take no images, and load no vision tower.")
    limit_mm_per_prompt: Mapping[str, Any] | None = flag(
        None, 'Most images in a prompt, as {"image": N}; by default 100. 0 loads no vision tower.'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = flag(
        None, "JSON object whose keys replace the image processor's settings, such as max_pixels."
    )
    mm_processor_cache_gb: float = flag(
        1.0,
        "GiB of host memory for decoded images, on each attention rank. With 0, steps decode them.",
        least=0,
        most=MAX_TIER_GIB,
    )
    enable_lora: bool = flag(False, "Serve LoRA adapters beside the model.")
    lora_modules: tuple[str, ...] = flag(
        (), "An adapter to serve from the start, as NAME=PATH. May be repeated."
    )
    max_loras: int = flag(
        4, "Slots on the device, and so the most adapters in one step.", least=1, most=64
    )
    max_lora_rank: int = flag(16, "Highest rank that a slot has room for.", least=1, most=512)
    max_cpu_loras: int = flag(
        32,
        "Most adapters in host memory, and never fewer than --max-loras. The others wait in "
        "temporary files.",
        least=1,
    )
    allowed_lora_sources: tuple[str, ...] = flag(
        (),
        "Where an adapter may be loaded from at run time: a folder, hub:OWNER or hub:OWNER/REPO. "
        "May be repeated. By default, nowhere.",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_modules", as_words(self.lora_modules))
        super().__post_init__()
        for name in ("lora_modules", "allowed_lora_sources"):
            if getattr(self, name) and not self.enable_lora:
                raise StartupError(f"{flag_name(name)} needs --enable-lora.")
        parse_pooler_config(self.pooler_config or {})
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise StartupError(f"--convert {self.convert} needs --runner pooling, not generate.")
        if not (self.max_images is None or _is_count(self.max_images)):
            raise StartupError(
                f"--limit-mm-per-prompt must give a count of images, not {self.max_images!r}."
            )
        if self.kv_disk_size and not self.kv_disk_path:
            raise StartupError("--kv-disk-size needs --kv-disk-path.")
        if "\0" in (self.kv_disk_path or ""):
            raise StartupError(f"--kv-disk-path must be a path, not {self.kv_disk_path!r}.")
        if self.block_size & (self.block_size - 1):
            raise StartupError(f"--block-size must be a power of two, not {self.block_size}.")
        if self.quantization not in (None, *QUANTIZATIONS):
            raise StartupError(
                f"--quantization {self.quantization} is not supported; it takes "
                f"{', '.join(QUANTIZATIONS)}."
            )
        if self.spec_method in ("draft_model", "eagle3") and not self.spec_model:
            raise StartupError(f"--spec-method {self.spec_method} needs --spec-model.")
        if self.spec_method == "ngram" and self.spec_model:
            raise StartupError("--spec-method ngram uses no model, so leave out --spec-model.")

    def refuse_kv_tiers(self) -> None:
        """For when prefix caching is off, which is the scheduler's setting."""
        for name in ("kv_offloading_size", "kv_disk_path"):
            if getattr(self, name):
                raise StartupError(
                    f"{flag_name(name)} needs --enable-prefix-caching, "
                    "since KV comes back through the prefix cache."
                )

    @property
    def pooler(self) -> PoolerOverrides:
        return parse_pooler_config(self.pooler_config or {})

    @property
    def max_images(self) -> int | None:
        """In a prompt, if the flag says. Limits on video and sound are moot: neither is taken."""
        limit = (self.limit_mm_per_prompt or {}).get("image")
        count: int | None = limit.get("count") if isinstance(limit, dict) else limit
        return count

    @property
    def max_drafts(self) -> int:
        """`spec_tokens`, or 0 when nothing drafts."""
        return self.spec_tokens if self.spec_model or self.spec_method != "auto" else 0

    @property
    def has_kv_tier(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_disk_path)

    @property
    def kv_host_bytes(self) -> int:
        """For all of the replica's ranks together."""
        return int(self.kv_offloading_size * 2**30)

    @property
    def kv_disk_bytes(self) -> int:
        """Likewise, or 0 without a disk tier."""
        return int((self.kv_disk_size or DEFAULT_KV_DISK_GIB) * 2**30) if self.kv_disk_path else 0


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31
