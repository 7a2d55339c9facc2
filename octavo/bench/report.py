"""The figures as tables for a person and as JSON for a program."""

import json
import os
import platform
from dataclasses import asdict, astuple, dataclass, field
from datetime import UTC, datetime
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from octavo.bench.summary import Objectives, Spread, Summary
from octavo.bench.traffic import Level
from octavo.bench.workload import Workload
from octavo_core.runtime.version import installed_version

NOTABLE_DELAY_MS = 50.0


@dataclass(kw_only=True)
class Report:
    label: str
    target: str
    model: str
    workload: Workload
    objectives: Objectives
    levels: list[tuple[Level, Summary]] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "target": self.target,
            "model": self.model,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "client": {
                "octavo": installed_version(),
                "platform": platform.platform(),
                "cores": os.cpu_count(),
            },
            "workload": _describe(self.workload),
            "objectives": asdict(self.objectives),
            "levels": [asdict(level) | asdict(summary) for level, summary in self.levels],
        }

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2) + "\n"

    def show(self, console: Console) -> None:
        console.print(f"{self.workload.name} on {self.model} at {self.target}", soft_wrap=True)
        stated = {name: ms for name, ms in asdict(self.objectives).items() if ms is not None}
        if len(self.levels) == 1:
            [(level, summary)] = self.levels
            console.print(_totals(level, summary, bool(stated)), _latencies(summary))
        else:
            console.print(_sweep(self.levels, bool(stated)))
        if stated:
            limits = (f"{name[:-3].upper()} {ms:g} ms" for name, ms in stated.items())
            console.print(f"Goodput counts requests within {', '.join(limits)}.", soft_wrap=True)
        for level, summary in self.levels:
            for remark in _remarks(level, summary, self.workload):
                where = f"At {level}: " if len(self.levels) > 1 else ""
                console.print(where + remark, style="yellow", soft_wrap=True)


def _describe(workload: Workload) -> dict[str, Any]:
    sampling = {name: value for name, value in asdict(workload.params).items() if value is not None}
    common = {"name": workload.name, "num_requests": workload.count, "seed": workload.seed}
    if workload.recorded:
        return common | sampling
    lengths = {
        "input_len": str(workload.inputs),
        "output_len": str(workload.outputs),
        "prefix_len": workload.prefix_len,
        "num_prefixes": workload.num_prefixes,
        "turns": workload.turns,
        "text": workload.text or workload.turns > 1,
    }
    return common | lengths | sampling


def _totals(level: Level, summary: Summary, with_goodput: bool) -> Table:
    table = Table(box=box.SIMPLE, show_header=False)
    s = summary
    table.add_row("Requests", f"{s.requests}, {level}; {s.failed} failed")
    table.add_row("Duration", f"{s.seconds:.2f} s")
    table.add_row("Throughput", f"{_number(s.requests_per_second)} requests/s")
    table.add_row(
        "Input",
        f"{_number(s.input_tokens_per_second)} tokens/s "
        f"({s.input_tokens:,} tokens, {s.cached_tokens:,} of them cached)",
    )
    table.add_row(
        "Output",
        f"{_number(s.output_tokens_per_second)} tokens/s "
        f"({s.output_tokens:,} tokens in {s.messages:,} messages)",
    )
    if with_goodput:
        table.add_row("Goodput", f"{_number(s.goodput)} requests/s ({s.attainment:.1%} of all)")
    return table


def _latencies(summary: Summary) -> Table:
    columns = (Column(name, justify="right") for name in ("mean", "p50", "p90", "p99", "max"))
    table = Table("ms", *columns, box=box.SIMPLE_HEAD)
    for name, spread in (
        ("First token (TTFT)", summary.ttft_ms),
        ("Per later token (TPOT)", summary.tpot_ms),
        ("Between messages (ITL)", summary.itl_ms),
        ("End to end (E2E)", summary.e2e_ms),
    ):
        if spread:
            table.add_row(name, *map(_number, astuple(spread)))
    return table


def _sweep(levels: list[tuple[Level, Summary]], with_goodput: bool) -> Table:
    names = ["failed", "output\ntok/s", *["good\nreq/s"] * with_goodput]
    names += [f"{name} ms\np50\np99" for name in ("TTFT", "TPOT", "E2E")]
    columns = (Column(name, justify="right", overflow="fold") for name in names)
    table = Table("level", *columns, box=box.SIMPLE_HEAD)
    for level, s in levels:
        table.add_row(
            str(level),
            f"{s.failed}/{s.requests}",
            _number(s.output_tokens_per_second),
            *[_number(s.goodput)] * with_goodput,
            *map(_middle_and_tail, (s.ttft_ms, s.tpot_ms, s.e2e_ms)),
        )
    return table


def _middle_and_tail(spread: Spread | None) -> str:
    return f"{_number(spread.p50)}\n{_number(spread.p99)}" if spread else "-"


def _remarks(level: Level, summary: Summary, workload: Workload) -> list[str]:
    """Whatever makes the figures mean less than they seem to."""
    remarks = [f"{count} failed: {cause}" for cause, count in summary.failures.items()]
    if summary.ended_early and workload.params.ignore_eos:
        remarks.append(
            f"{summary.ended_early} requests ended early, so this server did less work than was "
            "asked; it may not know ignore_eos."
        )
    if (delay := summary.send_delay_ms) and delay.p99 > NOTABLE_DELAY_MS:
        cause = "--concurrency, or a busy client" if level.concurrency else "a busy client"
        remarks.append(
            f"Requests were sent up to {delay.max:,.0f} ms after they were due ({cause}); "
            "the latencies include that."
        )
    return remarks


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"
