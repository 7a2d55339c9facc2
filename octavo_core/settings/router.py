"""Flags of the router."""

import re
from dataclasses import dataclass
from typing import Literal

from octavo_core.errors import StartupError
from octavo_core.settings.flags import Settings, flag
from octavo_core.settings.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS

_ENDPOINT = r"((grpcs?|https?)://)?([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/\S*)?"


@dataclass(frozen=True, kw_only=True)
class RouterSettings(Settings):
    routing_policy: Literal["prefix", "hash-only", "least-loaded", "round-robin"] = flag(
        "prefix", "How to choose a replica."
    )
    split_min_tokens: int = flag(
        512, "Uncached tokens from which a prompt may go to a prefill replica.", least=1
    )
    split_patience: float = flag(
        8.0,
        "Most that a prefill replica may delay a first token, in multiples of the time that "
        "the decoder would take over the prompt.",
        least=0,
    )
    replica_timeout: float = flag(
        60.0, "Seconds that a request waits for a replica when it has none.", least=0
    )
    expected_models: tuple[str, ...] = flag(
        (), "Model that gives 503, not 404, and has gauges before any replica. May be repeated."
    )
    redis_timeout: float = flag(
        0.03, "Seconds that a request waits for Redis before it is routed without.", above=0
    )
    api_server_count: int = flag(
        1, "Router processes that share the ports, each on a core. Needs Linux.", least=1, most=64
    )
    max_open_requests: int = flag(
        16384, "Requests that one router process holds at once, shared between keys.", least=1
    )
    max_reply_memory: int = flag(
        1024, "MiB that one router process holds of replies that have not been read.", least=1
    )
    max_connections: int = flag(
        20000, "HTTP connections that one router process serves at once; more are refused.", least=1
    )
    max_grpc_connections: int = flag(
        4096, "gRPC connections to one router process, each of any number of calls.", least=1
    )
    request_read_timeout: float = flag(
        60.0, "Seconds that an HTTP client gets to send one whole request.", above=0
    )
    api_key: tuple[str, ...] = flag(
        (), "Key that clients must show. Repeat for several; each has its own cache.", secret=True
    )
    api_keys_file: str | None = flag(
        None, "YAML or JSON file of keys with names, weights and rates. Reloaded as it changes."
    )
    allowed_origins: tuple[str, ...] = flag(
        (), "Origin whose web pages may call the HTTP API (CORS), or *. May be repeated."
    )
    allowed_media_domains: tuple[str, ...] = flag(
        (), "HOST or HOST:PORT from which images' URLs may be fetched. May be repeated."
    )
    tool_call_parser: str = flag(
        "auto",
        "Form of the model's tool calls, by vLLM's name; auto reads it from the chat template.",
        choices=TOOL_CALL_PARSERS,
    )
    reasoning_parser: str = flag(
        "auto",
        "Form of the model's reasoning, by vLLM's name; auto reads it from the chat template.",
        choices=REASONING_PARSERS,
    )
    strict_requests: bool = flag(
        False, "Refuse an HTTP request that has a field which would be ignored."
    )
    metrics_from: tuple[str, ...] = flag(
        (), "NAME=URL of another service's /metrics to serve with this router's. May be repeated."
    )
    vllm_metric_names: bool = flag(False, "Also export vLLM's metrics, under its names.")
    otlp_traces_endpoint: str | None = flag(
        None, "OpenTelemetry collector that gets each request's trace, as in grpc://HOST:4317."
    )
    ssl_certfile: str | None = flag(None, "Certificate (PEM) of the public gRPC and HTTP ports.")
    ssl_keyfile: str | None = flag(None, "Private key (PEM) for --ssl-certfile.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(key.strip() for key in self.api_key):
            raise StartupError("--api-key must not be empty.")
        if self.api_keys_file is not None and not self.api_keys_file.strip():
            raise StartupError("--api-keys-file must not be empty.")
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise StartupError("--ssl-certfile and --ssl-keyfile must be given together.")
        if not all(re.fullmatch(r"[^=]+=https?://\S+", source) for source in self.metrics_from):
            raise StartupError("--metrics-from must look like NAME=http://HOST:PORT/metrics.")
        if self.otlp_traces_endpoint and not re.fullmatch(_ENDPOINT, self.otlp_traces_endpoint):
            raise StartupError(
                "--otlp-traces-endpoint must look like grpc://HOST:4317 or https://HOST:4317."
            )
