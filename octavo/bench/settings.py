"""Flags of `octavo bench`. Those that are None take their value from a preset or the command."""

from dataclasses import dataclass
from typing import Literal

from octavo_core.settings.flags import Settings, flag


@dataclass(frozen=True, kw_only=True)
class TargetSettings(Settings):
    url: str | None = flag(
        None, "A running server: HOST:PORT for Octavo's gRPC, http://HOST:PORT for OpenAI's API."
    )
    model: str | None = flag(None, "The model. A server that has only one needs no name.")
    api_key: str | None = flag(None, "The server's API key.", secret=True)
    tls: bool = flag(False, "Connect to gRPC over TLS.")
    extra_body: str | None = flag(
        None, "JSON object to merge into each HTTP request. A null removes that field."
    )
    request_timeout: float = flag(600.0, "Seconds after which a request has failed.", above=0)


@dataclass(frozen=True, kw_only=True)
class LocalSettings(Settings):
    """For the commands that load --model themselves when there is no --url."""

    shape: Literal["llama8b", "qwen0.6b"] | None = flag(
        None, "Load random weights of this shape, in place of --model."
    )
    offline: bool = flag(False, "Measure `LLM` in this process, and not the three services.")


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings(Settings):
    preset: Literal["W1", "W2", "W3", "W4", "C1", "C2", "C3", "C4"] | None = flag(
        None, "A standard workload, which other flags may change."
    )
    dataset: str | None = flag(None, "JSONL file of prompts, in place of random ones.")
    num_requests: int | None = flag(None, "Requests, or conversations, in one run.", least=1)
    input_len: str | None = flag(None, "New prompt tokens in a request: 512, or a range, 100-1024.")
    output_len: str | None = flag(None, "Tokens to generate for a request: 128, or a range.")
    prefix_len: int | None = flag(None, "Shared tokens that come before those.", least=0)
    num_prefixes: int | None = flag(None, "Different shared prefixes, taken in turn.", least=1)
    turns: int | None = flag(None, "Requests in a chat; each holds all that came before.", least=1)
    text: bool = flag(False, "Send random words, about a token each, in place of token ids.")
    vocab_size: int = flag(32_000, "Random token ids stay below this.", least=16, most=2**31 - 1)
    temperature: float | None = flag(None, "By default 0, which is greedy.", least=0, most=100)
    top_k: int | None = flag(None, "Sample among this many tokens.", least=1, most=2**31 - 1)
    top_p: float | None = flag(None, "Sample among this much probability.", above=0, most=1)
    ignore_eos: bool = flag(True, "Generate to the full length, whatever the model says.")
    seed: int = flag(0, "Fixes lengths and arrivals. Random prompts are new in every run.")


@dataclass(frozen=True, kw_only=True)
class TrafficSettings(Settings):
    concurrency: str | None = flag(None, "Most requests in flight. A list, as 1,4,16, is a sweep.")
    request_rate: str | None = flag(None, "Poisson arrivals a second. A list is a sweep.")
    think_time: float = flag(0.0, "Seconds between a reply and the next turn.", least=0, most=86400)
    warmup: int = flag(1, "Short requests to send first, unmeasured.", least=0)
    repeats: int = flag(1, "Runs at each level, whose requests are pooled.", least=1)


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    slo_ttft: float | None = flag(None, "Goodput's objective for the first token, in ms.", above=0)
    slo_tpot: float | None = flag(None, "The same for the time per later token, in ms.", above=0)
    slo_e2e: float | None = flag(None, "The same for a whole request, in ms.", above=0)
    output_json: str | None = flag(None, "File for the figures as JSON; - is standard output.")
    plot: str | None = flag(None, "SVG, PNG or PDF file for throughput against latency.")
    label: str | None = flag(None, "What the JSON and the plot call this target.")
