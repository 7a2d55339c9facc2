"""`octavo bench` and its commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from octavo.bench.settings import (
    LocalSettings,
    ReportSettings,
    TargetSettings,
    TrafficSettings,
    WorkloadSettings,
)
from octavo.cli.command import VllmCommand
from octavo.cli.options import with_settings
from octavo.supervisor.layout import ServerSettings
from octavo_core.errors import OctavoError
from octavo_core.settings.flags import flag_name
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings

if TYPE_CHECKING:
    from octavo.bench.report import Report

app = typer.Typer(help="Measure Octavo, or any OpenAI-compatible server.", no_args_is_help=True)

LOADS = "Without --url it loads --model or --shape, with the flags of `octavo serve`."


def _add_loading_command(name: str, purpose: str) -> None:
    """`latency` and `throughput` differ only in the workload that they start from."""

    def command(
        target: TargetSettings,
        local: LocalSettings,
        workload: WorkloadSettings,
        traffic: TrafficSettings,
        output: ReportSettings,
        worker: WorkerSettings,
        replicas: ServeSettings,
        parallel: ParallelSettings,
        planning: PlannerSettings,
    ) -> None:
        from octavo.bench.local import load_and_run
        from octavo.bench.options import DEFAULTS, choose_target, choose_workload
        from octavo.bench.run import Benchmark

        benchmark = Benchmark(choose_workload(workload, DEFAULTS[name]), traffic, output)
        if target.url:
            for group in (local, worker, replicas, parallel, planning):
                for variable in group.variables():
                    flag = flag_name(variable.removeprefix("OCTAVO_").lower())
                    raise OctavoError(f"{flag} is for loading a model, and not for --url.")
            _exit(benchmark.against(choose_target(target), target.request_timeout))
        service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
        settings = ServerSettings(worker, replicas, parallel, planning, service=service)
        _exit(load_and_run(benchmark, target, local, settings))

    app.command(name, cls=VllmCommand, help=f"{purpose}\n\n{LOADS}")(with_settings(command))


_add_loading_command("latency", "Time requests one after another.")
_add_loading_command("throughput", "Send all requests at once, and count tokens a second.")


@app.command()
@with_settings
def serve(
    target: TargetSettings,
    workload: WorkloadSettings,
    traffic: TrafficSettings,
    output: ReportSettings,
) -> None:
    """Put a running server under a closed loop or Poisson arrivals, or sweep either."""
    from octavo.bench.options import DEFAULTS, choose_target, choose_workload
    from octavo.bench.run import Benchmark

    benchmark = Benchmark(choose_workload(workload, DEFAULTS["serve"]), traffic, output)
    _exit(benchmark.against(choose_target(target), target.request_timeout))


@app.command()
def plot(
    reports: Annotated[list[Path], typer.Argument(help="Files written by --output-json.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="An SVG, PNG or PDF file.")],
) -> None:
    """Draw several sweeps in one plot of throughput against latency."""
    from octavo.bench.plot import check_can_plot, draw, read_curve

    check_can_plot(output)
    draw([read_curve(path) for path in reports], output)


def _exit(report: "Report") -> None:
    """A script that reads only the status should still learn that requests failed."""
    raise typer.Exit(1 if any(summary.failed for _, summary in report.levels) else 0)
