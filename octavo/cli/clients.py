"""The commands that use a server: a chat in the terminal, and batch files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from octavo.cli.options import ApiKey
from octavo.supervisor.layout import ServerSettings
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.serve import ServeSettings
from octavo_core.settings.service import ROUTER_PORTS, ServiceSettings
from octavo_core.settings.worker import WorkerSettings


def chat(
    address: Annotated[
        str, typer.Argument(help="HOST:PORT of the router's gRPC port.")
    ] = f"127.0.0.1:{ROUTER_PORTS.grpc}",
    model: Annotated[str, typer.Option(help="An adapter, or one of several models.")] = "",
    system_prompt: Annotated[str | None, typer.Option(help="Opens the conversation.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in a reply.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Goes with the first message. May be repeated."),
    ] = None,
    api_key: ApiKey = None,
    tls: Annotated[bool, typer.Option("--tls", help="Connect over TLS.")] = False,
) -> None:
    """Talk to a served model."""
    from octavo.chat import run_chat

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    run_chat(
        address,
        model=model,
        system=system_prompt,
        params=params,
        images=image or (),
        api_key=api_key,
        tls=tls,
    )


def run_batch(
    worker: WorkerSettings,
    replicas: ServeSettings,
    parallel: ParallelSettings,
    planning: PlannerSettings,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="Requests, as JSONL.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="Results, as JSONL.")],
    model: Annotated[str | None, typer.Option(help="A model to load for this batch.")] = None,
    url: Annotated[str | None, typer.Option(help="A running server, in place of --model.")] = None,
    api_key: ApiKey = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 64,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start over.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run again the lines that failed before.")
    ] = False,
    fail_on_error: Annotated[
        bool, typer.Option("--fail-on-error", help="Exit with status 3 if any line has failed.")
    ] = False,
    strict_requests: Annotated[
        bool, typer.Option("--strict-requests", help="Fail a line that has an ignored field.")
    ] = False,
) -> None:
    """Run a file in OpenAI's batch format. The same command resumes after an interruption."""
    from octavo.batch import run_batch

    _check_target(model, url, strict_requests)
    routing = RouterSettings(strict_requests=strict_requests)
    service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
    settings = ServerSettings(worker, replicas, parallel, planning, routing, service=service)
    summary = run_batch(
        input_file,
        output_file,
        server=url or partial(_start_server, str(model), settings),
        api_key=api_key,
        concurrency=concurrency,
        overwrite=overwrite,
        retry_failed=retry_failed,
    )
    typer.echo(summary, err=True)
    if fail_on_error and summary.failed:
        raise typer.Exit(3)  # 1 is a run that stopped, and 2 a wrong command line


def _check_target(model: str | None, url: str | None, strict_requests: bool) -> None:
    if (model is None) == (url is None):
        raise StartupError("Give either --model, to load one, or --url of a running server.")
    if url and strict_requests:
        raise StartupError("With --url, --strict-requests is a flag of that server.")


@contextmanager
def _start_server(model: str, settings: ServerSettings) -> Iterator[str]:
    from octavo.supervisor.server import local_server

    with local_server(model, settings) as server:
        yield server.http_url
