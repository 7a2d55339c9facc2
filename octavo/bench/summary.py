"""From samples to figures.

A failed request adds nothing to throughput or to the latencies, where a quick refusal would pass
for speed. It is counted by cause, its time is part of the run's, and it misses every objective.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo.bench.target import Sample


@dataclass(frozen=True, slots=True)
class Objectives:
    """The most that a request may take, in ms, and still count towards goodput."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    requests: int
    failed: int
    failures: dict[str, int]  # by cause
    ended_early: int  # succeeded with fewer tokens than were asked for
    seconds: float
    run_seconds: list[float]  # of each run, from its first request's due time to its last end
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    messages: int  # that held them
    requests_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    goodput: float  # requests a second that met every objective
    attainment: float  # their share of all requests
    ttft_ms: Spread | None  # to the first token
    tpot_ms: Spread | None  # each request's mean time for a token after its first message
    itl_ms: Spread | None  # between messages, over all requests
    e2e_ms: Spread | None
    send_delay_ms: Spread | None  # from due to sent; it is part of ttft and e2e


@dataclass(frozen=True, slots=True)
class _Timing:
    ttft_ms: float
    tpot_ms: float | None  # None if the first message held every token
    e2e_ms: float

    def meets(self, objectives: Objectives) -> bool:
        pairs = (
            (self.ttft_ms, objectives.ttft_ms),
            (self.tpot_ms, objectives.tpot_ms),
            (self.e2e_ms, objectives.e2e_ms),
        )
        return all(took is None or most is None or took <= most for took, most in pairs)


def summarize(runs: Sequence[Sequence[Sample]], objectives: Objectives | None = None) -> Summary:
    samples = [sample for run in runs for sample in run]
    run_seconds = [max(s.ended for s in run) - min(s.due for s in run) for run in runs]
    seconds = sum(run_seconds)
    done = [(sample, sample.usage) for sample in samples if sample.usage and not sample.error]
    timings = [_timing(sample, usage.completion_tokens) for sample, usage in done]
    good = sum(timing.meets(objectives or Objectives()) for timing in timings)
    inputs = sum(usage.prompt_tokens for _, usage in done)
    outputs = sum(usage.completion_tokens for _, usage in done)
    return Summary(
        requests=len(samples),
        failed=len(samples) - len(done),
        failures=_by_cause([sample.error for sample in samples if sample.error]),
        ended_early=sum(usage.completion_tokens < sample.max_tokens for sample, usage in done),
        seconds=seconds,
        run_seconds=run_seconds,
        input_tokens=inputs,
        cached_tokens=sum(usage.cached_tokens for _, usage in done),
        output_tokens=outputs,
        messages=sum(len(sample.gaps) + 1 for sample, _ in done),
        requests_per_second=len(done) / seconds,
        input_tokens_per_second=inputs / seconds,
        output_tokens_per_second=outputs / seconds,
        goodput=good / seconds,
        attainment=good / len(samples),
        ttft_ms=_spread([timing.ttft_ms for timing in timings]),
        tpot_ms=_spread([timing.tpot_ms for timing in timings if timing.tpot_ms is not None]),
        itl_ms=_spread([1000 * gap for sample, _ in done for gap in sample.gaps]),
        e2e_ms=_spread([timing.e2e_ms for timing in timings]),
        send_delay_ms=_spread([1000 * (sample.sent - sample.due) for sample in samples]),
    )


def _timing(sample: Sample, tokens: int) -> _Timing:
    first = sample.ended if sample.first is None else sample.first
    later = tokens - sample.first_tokens
    per_token = 1000 * (sample.ended - first) / later if later > 0 else None
    return _Timing(1000 * (first - sample.due), per_token, 1000 * (sample.ended - sample.due))


def _spread(values: Sequence[float]) -> Spread | None:
    """Percentiles are interpolated between the two nearest values."""
    if not values:
        return None
    return Spread(float(np.mean(values)), *np.percentile(values, (50, 90, 99, 100)).tolist())


def _by_cause(errors: Sequence[str]) -> dict[str, int]:
    """Messages that differ only in their later numbers, such as lengths, are one cause."""
    examples: dict[str, str] = {}
    causes = [
        examples.setdefault(error[:10] + re.sub(r"\d+", "", error[10:]), error) for error in errors
    ]
    return dict(Counter(causes).most_common())
