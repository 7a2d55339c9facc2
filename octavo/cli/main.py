"""The list of commands, and the one place where an error becomes a sentence."""

import sys
from typing import Annotated

import typer

from octavo.cli import bench, check, clients, diagnostics, download, explain, services
from octavo.cli.command import VllmCommand
from octavo.cli.options import with_settings
from octavo_core.errors import OctavoError
from octavo_core.runtime.version import installed_version


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(installed_version())
        raise typer.Exit


def _octavo(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An inference server for open-weight language models.

    A service's flag --some-name can also be set as OCTAVO_SOME_NAME.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_octavo, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for command in (
        services.serve,
        services.router,
        services.scheduler,
        services.worker,
        clients.run_batch,
        check.check,
        download.download,
    ):
        app.command(cls=VllmCommand)(with_settings(command))
    for client in (clients.chat, diagnostics.doctor, explain.explain, diagnostics.trace):
        app.command()(client)
    app.add_typer(bench.app, name="bench")
    return app


def main() -> None:
    try:
        build_app()(prog_name="octavo")
    except OctavoError as error:
        sys.exit(f"Error: {error}")
