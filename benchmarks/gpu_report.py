"""The table that gpu_figures.py prints, and the rules for when a figure earns a verdict."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_limits import Card, least_seconds
from rich import box
from rich.table import Table

from octavo.bench.presets import PRESETS, QUANTIZED_SHAPES, SHAPES

ALL_SHAPES = SHAPES | QUANTIZED_SHAPES
LARGE, SMALL = "llama8b", "qwen0.6b"
WORKLOADS = ("W1", "W2", "W3", "W4")
# Octavo's speed over vLLM's.
TARGETS = {
    LARGE: {"W1": 1.10, "W2": 1.05, "W3": 1.05, "W4": 1.00, "warm start": 3.0},
    SMALL: {"W1": 1.75, "W2": 1.15, "W3": 1.20, "W4": 1.00, "warm start": 3.0},
}
# For vLLM 0.26 on an H100. Triton's attention is the best for one stream, by up to 1.8 times, and
# the default is far better at prefill. So a workload is judged only once it has run with both.
VLLM_SETTINGS: list[dict[str, Any]] = [{"attention_backend": "TRITON_ATTN"}, {}]

Figures = dict[tuple[str, str, str], list[float]]  # by shape, engine and name


class Bound(NamedTuple):
    least: float = -float("inf")
    most: float = float("inf")

    def holds(self, value: float) -> bool:
        return self.least <= value <= self.most

    def __str__(self) -> str:
        return f"at most {self.most:g}" if self.most < float("inf") else f"at least {self.least:g}"


# In standard deviations; gpu_output_check.py defines them.
OUTPUT_CHECKS = {
    "greedy shortfall": ("Greedy tokens, shortfall from transformers' best", Bound(most=0.25)),
    "sampling bias": ("Sampled tokens, bias from transformers' distribution", Bound(most=5)),
}
# transformers does not round the activations to FP8, which moves every logit a little.
FP8_SHORTFALL = Bound(most=1)


class Row(NamedTuple):
    title: str
    value: float | None
    bound: Bound | None = None
    raw: str = ""


def workloads_of(shape: str) -> tuple[str, ...]:
    return WORKLOADS[:2] if shape in QUANTIZED_SHAPES else WORKLOADS


def vllm_label(settings: dict[str, Any]) -> str:
    return f"vLLM {json.dumps(settings)}"


class Report:
    def __init__(self, figures: Figures, shape: str, vllm_settings: list[dict[str, Any]]) -> None:
        self._figures, self._shape = figures, shape
        self._peers = [vllm_label(settings) for settings in vllm_settings]

    def table(self, toy: bool = False) -> Table:
        obstacle = "this is toy scale" if toy else self._obstacle()
        table = Table(self._shape, "", "result", "target", "", box=box.MARKDOWN)
        table.caption = obstacle and f"No verdict on speed: {obstacle}."

        def add(row: Row, words: tuple[str, str]) -> None:
            result, verdict = "unmeasured", ""
            if row.value is not None:
                result = f"{row.value:.3f}".rstrip("0").rstrip(".")
                verdict = words[row.bound.holds(row.value)] if row.bound else ""
            table.add_row(row.title, "" if toy else row.raw, result, str(row.bound or ""), verdict)

        for row in self._output_rows():
            add(row, ("WRONG", "right"))
        own = self._quantized_rows() if self._shape in QUANTIZED_SHAPES else self._own_rows()
        for row in [*self._rows_against_vllm(), *own]:
            add(row, ("", "") if obstacle else ("MISSED", "met"))
        return table

    def output_is_wrong(self) -> bool:
        rows = self._output_rows()
        return any(r.value is not None and r.bound and not r.bound.holds(r.value) for r in rows)

    def _obstacle(self) -> str | None:
        if self.output_is_wrong():
            return "Octavo's output is wrong"
        if any(row.value is None for row in self._output_rows()):
            return "Octavo's output has not been checked"
        if self._shape in TARGETS and self._best("W1", self._peers[0]) is None:
            return f"{self._peers[0]} has not run"
        return None

    def _best(self, name: str, engine: str = "Octavo") -> float | None:
        return min(self._figures.get((self._shape, engine, name), ()), default=None)

    def _output_rows(self) -> list[Row]:
        checks = OUTPUT_CHECKS.items()
        rows = [Row(title, self._best(n, "transformers"), bound) for n, (title, bound) in checks]
        if self._shape.endswith("fp8"):
            rows[0] = rows[0]._replace(bound=FP8_SHORTFALL)
        return rows

    def _rows_against_vllm(self) -> Iterator[Row]:
        targets = TARGETS.get(self._shape, {})
        for name in targets or workloads_of(self._shape):
            peers = self._peers if name in WORKLOADS else self._peers[:1]
            times = [time for peer in peers if (time := self._best(name, peer)) is not None]
            ours, theirs = self._best(name), min(times, default=None)
            raw = f"{_in_own_unit(name, ours)} against {_in_own_unit(name, theirs)}"
            if 0 < len(times) < len(peers):
                raw, theirs = f"{raw} ({len(times)} of {len(peers)} settings)", None
            bound = Bound(least=targets[name]) if targets else None
            yield Row(f"{name}, times vLLM's speed", _over(theirs, ours), bound, raw)

    def _quantized_rows(self) -> Iterator[Row]:
        measured = [self._best(name, "card") for name in Card._fields]
        for name in workloads_of(self._shape):
            turns = [turn for [turn] in PRESETS[name].draw()]
            lengths = [(len(t.prompt), t.max_tokens) for t in turns]  # type: ignore[arg-type]
            ours, limit = self._best(name), None
            if None not in measured:
                limit = least_seconds(ALL_SHAPES[self._shape], lengths, Card._make(measured))
            raw = f"{_in_own_unit(name, ours)} against {_in_own_unit(name, limit)}"
            yield Row(f"{name}, share of the limit", _over(limit, ours), None, raw)
        yield Row("Start with no kernel compiled, s", self._best("first start"))
        yield Row("Kernels compiled while serving", self._best("compiled"), Bound(most=0))

    def _own_rows(self) -> Iterator[Row]:
        best = self._best

        def if_large(bound: Bound) -> Bound | None:
            return bound if self._shape == LARGE else None

        yield Row("Start with no kernel compiled, s", best("first start"))
        split = _over(best("W2"), best("W2", "LLM"))
        yield Row("W2, time served over time in LLM", split, Bound(most=1.03))
        yield Row("Device busy, one stream", best("W1 busy"), if_large(Bound(least=0.97)))
        yield Row("Device busy, batch of 256", best("greedy busy"), if_large(Bound(least=0.97)))
        yield Row("Mixed steps, share of time in kernels", best("mixed kernels", "LLM"))
        yield Row("Kernels compiled while serving", best("compiled"), Bound(most=0))
        sampling = _over(best("truncated"), best("greedy"))
        yield Row("top-k and top-p over greedy, at 256", sampling, if_large(Bound(most=1.05)))
        yield Row("Long prefill, fewest tokens to a stream", best("fewest tokens"), Bound(least=4))
        yield Row("Long prefill, longest silence over its time", best("silence"), Bound(most=0.5))


def _over(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b


def _in_own_unit(name: str, seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if name not in WORKLOADS:
        return f"{seconds:.1f} s"
    turns = [turn for [turn] in PRESETS[name].draw()]
    if name == "W1":
        return f"{1000 * seconds / turns[0].max_tokens:.2f} ms a token"
    if name == "W4":
        return f"{sum(len(t.prompt) for t in turns) / seconds:,.0f} in/s"  # type: ignore[arg-type]
    return f"{sum(turn.max_tokens for turn in turns) / seconds:,.0f} out/s"
