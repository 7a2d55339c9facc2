"""A whole benchmark: warm up, run every level, and report."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from octavo.bench import plot
from octavo.bench.options import choose_levels
from octavo.bench.report import Report
from octavo.bench.settings import ReportSettings, TrafficSettings
from octavo.bench.summary import Objectives, summarize
from octavo.bench.target import Sample, Target
from octavo.bench.traffic import Level, Traffic
from octavo.bench.workload import Conversation, Workload
from octavo_core.errors import OctavoError

WARMUP_TOKENS = 8
STANDARD_OUTPUT = "-"

# Runs some conversations of a workload at a level, and tells of each sample as it comes.
Send = Callable[[Workload, Sequence[Conversation], Level, Callable[[Sample], object]], list[Sample]]


class Benchmark:
    """Making one checks all that can be checked without a server, so no run is lost to a typo."""

    def __init__(self, workload: Workload, traffic: TrafficSettings, output: ReportSettings):
        self.workload, self.levels = workload, choose_levels(traffic, workload)
        self._traffic, self._output = traffic, output
        if output.plot:
            plot.check_can_plot(Path(output.plot))
            _check_writable(Path(output.plot))
        if output.output_json and output.output_json != STANDARD_OUTPUT:
            _check_writable(Path(output.output_json))

    def against(self, target: Target, timeout: float) -> Report:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:

            def send(
                workload: Workload,
                conversations: Sequence[Conversation],
                level: Level,
                on_sample: Callable[[Sample], object],
            ) -> list[Sample]:
                pause = self._traffic.think_time
                traffic = Traffic(
                    target, workload, think_time=pause, timeout=timeout, on_sample=on_sample
                )
                return loop.run(traffic.run(conversations, level))

            try:
                loop.run(target.open())
                return self.run(send, target.address, target.model, target.vocab_size)
            finally:
                loop.run(target.close())

    def run(self, send: Send, target: str, model: str, vocab_size: int | None) -> Report:
        workload, output = self.workload, self._output
        if vocab_size and vocab_size < workload.vocab_size:
            workload = replace(workload, vocab_size=vocab_size)
        report = Report(
            label=output.label or target,
            target=target,
            model=model,
            workload=workload,
            objectives=Objectives(output.slo_ttft, output.slo_tpot, output.slo_e2e),
        )
        self._warm_up(send, workload)
        try:
            for level in self.levels:
                runs = [_run(send, workload, level) for _ in range(self._traffic.repeats)]
                report.levels.append((level, summarize(runs, report.objectives)))
        finally:
            if report.levels:  # an interrupted sweep keeps the levels that it finished
                self._publish(report)
        return report

    def _warm_up(self, send: Send, workload: Workload) -> None:
        if not (count := self._traffic.warmup):
            return
        samples = send(workload, shortened(workload, count), Level(), lambda sample: None)
        if all(sample.error for sample in samples):
            raise OctavoError(
                f"The warm-up failed: {str(samples[0].error).rstrip('.')}. "
                "To measure all the same, give --warmup 0."
            )

    def _publish(self, report: Report) -> None:
        path = self._output.output_json
        report.show(Console(stderr=path == STANDARD_OUTPUT, markup=False, highlight=False))
        if path == STANDARD_OUTPUT:
            sys.stdout.write(report.as_json())
        elif path:
            try:
                Path(path).write_text(report.as_json())
            except OSError as error:
                raise OctavoError(f"Cannot write {path} ({error.strerror}).") from None
        if self._output.plot:
            plot.draw([plot.curve_of(report.as_dict())], Path(self._output.plot))


def shortened(workload: Workload, count: int) -> list[Conversation]:
    """Requests like the workload's first, with little output."""
    drawn = replace(workload, count=count).draw()
    return [[replace(turn, max_tokens=min(turn.max_tokens, WARMUP_TOKENS))] for turn, *_ in drawn]


def _run(send: Send, workload: Workload, level: Level) -> list[Sample]:
    conversations = workload.draw()
    with _progress(str(level), sum(map(len, conversations))) as advance:
        return send(workload, conversations, level, advance)


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[Sample], object]]:
    console = Console(stderr=True)
    # Seldom redrawn, since the client may share its cores with the server.
    with Progress(
        title,
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=1,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda sample: bar.advance(task)


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OctavoError(f"Cannot write {path}; name a file in a folder that you may write to.")
