"""What becomes of each flag of `vllm serve`, and so of each argument of its `LLM`.

The names are those of vLLM 0.26, and of earlier releases where command lines still have them.
A flag of our own with the same name comes first, and is changed only by `CONVERSIONS`.
"""

from typing import Any

from octavo_core.settings.vllm import values
from octavo_core.settings.vllm.rules import Harmless, Lacking, Options, Rule, each, is_unset

SHORT_FORMS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-q": "quantization",
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-sc": "speculative_config",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
}

CONVERSIONS: dict[str, Rule] = {
    "allowed_origins": values.allowed_origins,
    "convert": lambda value, _: {} if is_unset(value) else {"convert": value},
    "dtype": values.dtype,
    "kv_cache_dtype": values.kv_cache_dtype,
    "kv_offloading_size": lambda value, _: {} if is_unset(value) else {"kv_offloading_size": value},
    "limit_mm_per_prompt": values.limit_mm_per_prompt,
    "load_format": values.load_format,
    "lora_modules": values.lora_modules,
    "max_model_len": values.max_model_len,
    "max_num_batched_tokens": lambda value, _: {"max_num_batched_tokens": values.count(value)},
    "pooler_config": lambda value, _: {} if is_unset(value) else {"pooler_config": value},
    "quantization": values.quantization,
    "runner": lambda value, _: {} if is_unset(value) else {"runner": value},
    "served_model_name": values.served_model_name,
    "spec_method": values.spec_method,
}

_INSIDES = Harmless("it only tunes vLLM's insides")
_ALWAYS = Harmless("Octavo always does this")
_TEMPLATE = Harmless("Octavo works this out from the model's chat template")
_LOGS = Harmless("Octavo has its own logs and metrics, and logs no prompt or reply")
_NO_VIDEO = Harmless("Octavo takes no video or sound, and lays a transparent image on white")
_FILES = Harmless("Octavo reads the tokenizer, template and config from transformers' files")
_NO_CODE = Harmless("Octavo never runs code from a model's repository")

_ENCODERS_APART = Lacking("replicas that only encode images")
_PLUGINS = Lacking("plug-in code")
_OFFLOAD = Lacking("weights that stay in host memory")
_SPREAD = Lacking(
    "one data-parallel group over several commands",
    "run `octavo worker` on each machine, with the same --scheduler-address",
)
_TLS = Lacking("client certificates and a choice of ciphers", "end TLS in a proxy")
_CORS = Lacking("CORS rules other than --allowed-origins", unless=('["*"]', "['*']"))


def _headless(_: Any, given: Options) -> Harmless | Lacking:
    return _ALWAYS if str(given.get("node_rank", 0)) != "0" else _SPREAD


def _local_replicas(value: Any, given: Options) -> Harmless | Lacking:
    return _ALWAYS if str(value) == str(given.get("data_parallel_size", 1)) else _SPREAD


def _with_float8_cache(lacking: Lacking) -> Rule:
    def rule(_: Any, given: Options) -> Harmless | Lacking:
        if "fp8" in str(given.get("kv_cache_dtype")):
            return lacking
        return Harmless("it applies only with --kv-cache-dtype fp8")

    return rule


def _executor(value: Any, _: Options) -> Harmless | Lacking:
    if value in ("mp", "uni", "ray"):
        return Harmless("Octavo starts its own ranks, and spans machines with --nnodes")
    return Lacking("ranks that another launcher starts")


def _task(value: Any, _: Options) -> Options | Lacking:
    if value in ("embed", "embedding", "classify"):
        return {"runner": "pooling", "convert": value.removesuffix("ding")}
    if value in ("generate", "score"):
        return {"runner": "pooling" if value == "score" else value}
    return Lacking(f"the task {value}")


# These take no value, and each has a --no- form.
SWITCHES: dict[str, Rule] = {
    **each(
        """async_scheduling disable_async_output_proc disable_cascade_attn
        disable_custom_all_reduce disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
        disable_nccl_for_dp_synchronization enable_bf16x3_router_gemm enable_chunked_prefill
        enable_cumem_allocator enable_dbo enable_ep_weight_filter enable_eplb
        enable_flash_late_interaction enable_flashinfer_autotune allow_deprecated_quantization
        enable_mamba_cache_stochastic_rounding fail_on_environ_validation kv_sharing_fast_prefill
        numa_bind scheduler_reserve_full_isl skip_tokenizer_init use_fp64_gumbel use_tqdm_on_load
        use_v2_block_manager""",
        _INSIDES,
    ),
    **each(
        """enable_offline_docs enable_prompt_tokens_details enable_request_id_headers
        enable_tokenizer_info_endpoint exclude_tools_when_tool_choice_none
        interleave_mm_strings""",
        _ALWAYS,
    ),
    **each("enable_auto_tool_choice enable_reasoning", _TEMPLATE),
    **each(
        """aggregate_engine_logging cudagraph_metrics disable_log_requests disable_log_stats
        disable_uvicorn_access_log enable_layerwise_nvtx_tracing enable_log_deltas
        enable_log_outputs enable_log_requests enable_logging_iteration_details enable_mfu_metrics
        enable_per_request_metrics enable_server_load_tracking jit_monitor_verbose kv_cache_metrics
        log_error_stack ray_workers_use_nsight""",
        _LOGS,
    ),
    **each("disable_chunked_mm_input disable_mm_preprocessor_cache skip_mm_profiling", _INSIDES),
    **each(
        """enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora
        fully_sharded_loras specialize_active_lora""",
        _INSIDES,
    ),
    **each(
        """data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
        enable_elastic_ep""",
        _SPREAD,
    ),
    **each("enable_mm_embeds enable_prompt_embeds", Lacking("prompts given as embeddings")),
    "allow_credentials": _CORS,
    "disable_fastapi_docs": Lacking("a way to hide /docs", "block the path in a proxy"),
    "disable_sliding_window": Lacking("full attention in windowed layers", "set --max-model-len"),
    "enable_force_include_usage": Lacking("usage in every stream", "send stream_options"),
    "enable_return_routed_experts": Lacking("a record of each token's experts"),
    "enable_sleep_mode": Lacking("a sleep mode"),
    "enable_ssl_refresh": Lacking("reloading of certificates", "restart the router"),
    "grpc": Lacking("vLLM's gRPC API", "its own is always on --grpc-port"),
    "headless": _headless,
    "calculate_kv_scales": _with_float8_cache(
        Lacking("KV scales that are measured at start", "they are the checkpoint's, or 1")
    ),
    "mm_encoder_only": _ENCODERS_APART,
    "return_tokens_as_token_ids": Lacking("token ids in place of text in every reply's logprobs"),
    "tokens_only": Lacking("vLLM's token-only routes", "/v1/completions takes token ids"),
    "trust_remote_code": _NO_CODE,
    "trust_request_chat_template": Lacking("templates sent in requests", "use --chat-template"),
}

# These take any number of values.
LISTS: dict[str, Rule] = {
    **each(
        "cuda_graph_sizes cudagraph_capture_sizes ignore_patterns numa_bind_cpus numa_bind_nodes",
        _INSIDES,
    ),
    **each("cpu_offload_params offload_params", _OFFLOAD),
    "collect_detailed_traces": Harmless("a trace always has a span for each phase of its request"),
    "kv_cache_dtype_skip_layers": _with_float8_cache(Lacking("a KV type for each layer")),
    "logits_processors": Lacking("custom logits processors"),
    "lora_target_modules": Lacking("adapters cut down to some modules", "each is served whole"),
}

# These take one value.
VALUED: dict[str, Rule] = {
    **each(
        """additional_config all2all_backend attention_backend attention_config compilation_config
        cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_address
        data_parallel_backend data_parallel_rpc_port data_parallel_supervisor_port
        dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend
        dcp_kv_cache_interleave_size decode_context_parallel_size distributed_timeout_seconds
        dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s eplb_config expert_placement_strategy gdn_prefill_backend
        guided_decoding_backend h11_max_header_count h11_max_incomplete_event_size ir_op_priority
        kernel_config linear_backend long_prefill_token_threshold
        mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
        mamba_ssm_cache_dtype max_cudagraph_capture_size max_long_partial_prefills
        max_num_partial_prefills max_num_scheduled_tokens max_parallel_loading_workers
        max_seq_len_to_capture model_impl model_loader_extra_config moe_backend num_scheduler_steps
        offload_backend offload_num_in_group offload_prefetch_step optimization_level
        override_attention_dtype performance_mode preemption_mode prefill_schedule_interval
        prefix_caching_hash_algo prefix_match_unit pt_load_map_location renderer_num_workers
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        stream_interval swap_space ubatch_size watermark""",
        _INSIDES,
    ),
    **each("chat_template_content_format reasoning_config", _TEMPLATE),
    **each(
        """disable_access_log_for_endpoints fingerprint_mode jit_monitor_mode
        kv_cache_metrics_sample log_config_file max_log_len profiler_config
        show_hidden_metrics_for_version uvicorn_log_level""",
        _LOGS,
    ),
    **each(
        """mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode
        mm_ipc_gpu_memory_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mm_tensor_ipc""",
        _INSIDES,
    ),
    **each("media_io_kwargs video_pruning_rate", _NO_VIDEO),
    "allowed_local_media_path": Harmless("Octavo refuses a request that names a local file"),
    **each("config_format tokenizer_mode", _FILES),
    **each("cpu_offload_gb offload_group_size", _OFFLOAD),
    **each("data_parallel_rank data_parallel_start_rank", _SPREAD),
    **each("ssl_ca_certs ssl_cert_reqs ssl_ciphers", _TLS),
    **each("allowed_headers allowed_methods", _CORS),
    **each(
        """io_processor_plugin middleware model_class_overrides reasoning_parser_plugin
        scheduler_cls tool_parser_plugin worker_cls worker_extension_cls""",
        _PLUGINS,
    ),
    "code_revision": _NO_CODE,
    "data_parallel_size_local": _local_replicas,
    "default_mm_loras": Lacking("adapters for images, audio and video"),
    "device_ids": Lacking("a list of devices", "set CUDA_VISIBLE_DEVICES"),
    "diffusion_config": Lacking("diffusion models"),
    "distributed_executor_backend": _executor,
    "fingerprint_value": Lacking("a chosen system_fingerprint"),
    "ec_transfer_config": _ENCODERS_APART,
    "hf_config_path": Lacking("a config.json from elsewhere", "use --hf-overrides"),
    "hf_token": Lacking("a hub token among the settings", "set HF_TOKEN", unless=("true",)),
    "kv_cache_memory_bytes": Lacking("a KV pool sized in bytes", "use --num-gpu-blocks-override"),
    "kv_events_config": Lacking("a stream of KV cache events"),
    "kv_offloading_backend": values.kv_offloading_backend,
    "kv_transfer_config": values.kv_transfer_config,
    "logprobs_mode": Lacking("logprobs other than the model's own", unless=("raw_logprobs",)),
    "lora_dtype": Harmless("an adapter is held in the type of the model's activations"),
    "max_logprobs": Harmless("the limit is fixed, and a request that passes it is refused"),
    "override_pooler_config": CONVERSIONS["pooler_config"],
    "prefill_context_parallel_size": Lacking("context parallelism", unless=("1",)),
    "quantization_config": Lacking("a recipe for quantising at load", "use --quantization"),
    "response_role": Lacking("another role for replies", unless=("assistant",)),
    "root_path": Lacking("routes under a prefix", "strip it in the proxy", unless=("/",)),
    "rope_scaling": values.rope_scaling,
    "rope_theta": values.rope_theta,
    "seed": Harmless("each request draws with a seed of its own, which it may set"),
    "shutdown_timeout": lambda value, _: {"drain_timeout": value},
    "speculative_config": values.speculative_config,
    "structured_outputs_config": values.structured_outputs_config,
    "task": _task,
    "tool_server": Lacking("tools that the server runs"),
    "uds": Lacking("a Unix socket to listen on"),
    "weight_transfer_config": Lacking("updates of loaded weights"),
}

# Flags of a router's own that scripts also give to `LLM`, which has no router.
ROUTER_ONLY: dict[str, Rule] = {
    "allowed_media_domains": Harmless("only a router fetches images"),
    "otlp_traces_endpoint": Harmless("only a router sends traces"),
}

RULES = SWITCHES | LISTS | VALUED | ROUTER_ONLY
