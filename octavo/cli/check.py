"""The command that checks this machine's kernels for a model."""

from typing import TYPE_CHECKING

import typer

from octavo.cli.options import Model
from octavo.install import require_worker_extra
from octavo_core.errors import OctavoError
from octavo_core.settings.worker import WorkerSettings

if TYPE_CHECKING:
    from gpu_worker.selfcheck.kernels import Outcome

_LINE = "{:<16} {:<42} {:>8} {:>11} {:>13}  {}"


def check(model: Model, worker: WorkerSettings) -> None:
    """Compare every kernel with its reference at a model's shapes, and print errors and speeds."""
    require_worker_extra()
    from gpu_worker.startup.report import check_kernels, check_start, describe_task

    failures = 0
    for number, (kernel, backend, outcome) in enumerate(check_kernels(model, worker)):
        if number == 0:
            typer.echo(f"Task: {describe_task(model, worker)}")
            typer.echo(f"Backend: {backend}")
            typer.echo(_LINE.format("Kernel", "Case", "Error", "Time", "Rate", "").rstrip())
        figures = f"{outcome.error:.1e}", f"{outcome.seconds * 1e6:,.0f} us", _rate(outcome)
        verdict = f"FAILED: {outcome.problem}" if outcome.problem else "ok"
        typer.echo(_LINE.format(str(kernel), outcome.case, *figures, verdict))
        failures += outcome.problem is not None
    if failures:
        raise OctavoError(f"{failures} of the cases failed.")
    spec = check_start(model, worker)
    replays = "" if worker.enforce_eager else ", and any replayed steps match eager ones"
    typer.echo(f"The model's logits are finite{replays}.")
    if spec.images:
        typer.echo(f"It takes images, up to {spec.images.max_per_prompt} in a prompt.")
    else:
        typer.echo(f"It takes no images{spec.no_images and ': '}{spec.no_images}.")


def _rate(outcome: "Outcome") -> str:
    if outcome.bytes_read:
        return f"{outcome.bytes_read / outcome.seconds / 1e9:,.1f} GB/s"
    return f"{outcome.operations / outcome.seconds / 1e9:,.1f} Gop/s" if outcome.operations else ""
