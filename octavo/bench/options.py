"""Reads the flags into a workload, its levels and a target, before anything is loaded or sent."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from octavo.bench.dataset import read_dataset
from octavo.bench.grpc_target import GrpcTarget
from octavo.bench.http_target import HttpTarget
from octavo.bench.presets import PRESETS
from octavo.bench.settings import TargetSettings, TrafficSettings, WorkloadSettings
from octavo.bench.target import Target
from octavo.bench.traffic import Level
from octavo.bench.workload import Span, Workload
from octavo.client import DEFAULT_ADDRESS
from octavo_core.errors import OctavoError
from octavo_core.settings.flags import flag_name

Number = TypeVar("Number", int, float)

DEFAULTS = {
    "latency": Workload(count=8, inputs=Span(32, 32), outputs=Span(128, 128), concurrency=1),
    "throughput": Workload(count=64, inputs=Span(256, 256), outputs=Span(128, 128)),
    "serve": Workload(count=64, inputs=Span(256, 256), outputs=Span(128, 128), concurrency=16),
}
RANDOM_ONLY = ("preset", "input_len", "prefix_len", "num_prefixes", "turns", "text")


def choose_workload(flags: WorkloadSettings, default: Workload) -> Workload:
    base = PRESETS[flags.preset] if flags.preset else default
    sampling = _given(temperature=flags.temperature, top_k=flags.top_k, top_p=flags.top_p)
    inputs, outputs = flags.input_len, flags.output_len
    changes = _given(
        count=flags.num_requests,
        inputs=None if inputs is None else Span.parse("--input-len", inputs),
        outputs=None if outputs is None else Span.parse("--output-len", outputs),
        prefix_len=flags.prefix_len,
        num_prefixes=flags.num_prefixes,
        turns=flags.turns,
        params=replace(base.params, ignore_eos=flags.ignore_eos, **sampling),
    )
    workload = replace(base, text=flags.text, seed=flags.seed, **changes)
    if flags.dataset:
        return _from_file(workload, flags)
    if workload.num_prefixes > 1 and not workload.prefix_len:
        raise OctavoError("--num-prefixes needs --prefix-len.")
    if flags.preset:
        name = base.name if workload == base else f"{base.name}, changed"
    else:
        kinds = {"multi-turn": workload.turns > 1, "shared-prefix": workload.prefix_len > 0}
        name = next((kind for kind, applies in kinds.items() if applies), base.name)
    return replace(workload, name=name, vocab_size=flags.vocab_size)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _from_file(workload: Workload, flags: WorkloadSettings) -> Workload:
    assert flags.dataset
    for name in RANDOM_ONLY:
        if getattr(flags, name):
            raise OctavoError(f"{flag_name(name)} is for random prompts, and not for --dataset.")
    path, override = Path(flags.dataset), flags.output_len is not None
    recorded = read_dataset(
        path, flags.num_requests, workload.outputs, override=override, seed=flags.seed
    )
    return replace(workload, name=path.name, count=len(recorded), recorded=recorded)


def choose_levels(flags: TrafficSettings, workload: Workload) -> list[Level]:
    limits = _numbers("--concurrency", flags.concurrency, int)
    rates = _numbers("--request-rate", flags.request_rate, float)
    if len(limits) > 1 and len(rates) > 1:
        raise OctavoError("Sweep either --concurrency or --request-rate, not both.")
    if rates:  # arrivals wait for nobody, unless a limit is asked for
        capped = [Level(limit, rate) for limit in limits for rate in rates]
        return capped or [Level(None, rate) for rate in rates]
    if limits and max(limits) > workload.count:
        raise OctavoError(
            f"--concurrency {max(limits)} cannot be reached with {workload.count} requests; "
            "raise --num-requests."
        )
    usual = workload.concurrency and min(workload.concurrency, workload.count)
    return [Level(limit) for limit in limits] or [Level(usual)]


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number]:
    if text is None:
        return []
    try:
        numbers = [kind(each) for each in text.split(",")]
        if all(0 < number < math.inf for number in numbers):
            return numbers
    except ValueError:
        pass
    raise OctavoError(f"{flag} must be a number above 0, or a list such as 1,4,16, not {text!r}.")


def choose_target(flags: TargetSettings) -> Target:
    url = flags.url or DEFAULT_ADDRESS
    if not url.lower().startswith(("http://", "https://")):
        if flags.extra_body is not None:
            raise OctavoError("--extra-body needs an http:// or https:// --url.")
        return GrpcTarget(url, flags.model, flags.api_key, flags.tls)
    if flags.tls and not url.lower().startswith("https://"):
        raise OctavoError("--tls is for gRPC; for HTTP, begin --url with https://.")
    try:
        extra = json.loads(flags.extra_body or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise OctavoError('--extra-body must be a JSON object, such as {"ignore_eos": null}.')
    return HttpTarget(url, flags.model, flags.api_key, extra)
