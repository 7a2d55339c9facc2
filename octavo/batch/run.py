"""Runs a batch: many requests in flight, results written in order, memory bounded."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, closing
from pathlib import Path

import httpx2
from rich import progress
from rich.console import Console

from octavo.batch.connection import Connection
from octavo.batch.lines import Line, read_lines
from octavo.batch.results import BatchTotals, Record, ResultFile
from octavo_core.errors import OctavoError

# Results wait in memory for a slow request ahead of them, but only this many for each connection.
LOOKAHEAD = 16


def run_batch(
    input_path: Path,
    output_path: Path,
    *,
    server: str | Callable[[], AbstractContextManager[str]],
    api_key: str | None = None,
    concurrency: int = 64,
    overwrite: bool = False,
) -> BatchTotals:
    """Answers every request of the input that the output does not answer yet.

    `server` is a URL, or starts a server and yields its URL. It is not called until the files
    have been checked, nor if no work is left.
    """
    if concurrency < 1:
        raise OctavoError(f"--concurrency must be at least 1, not {concurrency}.")
    try:
        with ExitStack() as stack:
            source = _rereadable(input_path, output_path, stack)
            total = sum(1 for _ in read_lines(source))
            if not total:
                raise OctavoError(f"{input_path} holds no requests.")
            lines = stack.enter_context(closing(read_lines(source)))
            results = stack.enter_context(closing(ResultFile(output_path)))
            if not overwrite:
                results.skip_answered(lines)
            if left := total - results.summary.skipped:
                url = server if isinstance(server, str) else stack.enter_context(server())
                tls = httpx2.create_ssl_context()
                connections = [Connection(url, api_key, tls) for _ in range(min(concurrency, left))]
                asyncio.run(_run(lines, total, results, connections))
            return results.summary
    except OSError as error:
        raise OctavoError(f"{error.filename or output_path}: {error.strerror}.") from error


def _rereadable(input_path: Path, output_path: Path, stack: ExitStack) -> Path:
    """The input is read twice, to count and to run, so a pipe is copied to a file first."""
    if input_path.is_file():
        if output_path.exists() and output_path.samefile(input_path):
            raise OctavoError("The input and the output are the same file.")
        return input_path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / input_path.name
    with input_path.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


async def _run(
    lines: Iterator[Line],
    total: int,
    results: ResultFile,
    connections: list[Connection],
) -> None:
    async with AsyncExitStack() as stack:
        for connection in connections:
            stack.push_async_callback(connection.close)
        await connections[0].check()
        results.discard_rest()
        bar = stack.enter_context(_progress_bar())
        task = bar.add_task("", total=total, completed=results.summary.skipped, failed=0)

        def write(record: Record) -> None:
            results.write(record)
            bar.update(task, advance=1, failed=results.summary.failed)

        await _answer_in_order(lines, connections, write)


async def _answer_in_order(
    lines: Iterator[Line],
    connections: list[Connection],
    write: Callable[[Record], None],
) -> None:
    numbered = enumerate(lines)
    room = asyncio.Semaphore(LOOKAHEAD * len(connections))
    finished: dict[int, Record] = {}
    written = 0

    async def work(connection: Connection) -> None:
        nonlocal written
        while await room.acquire() and (job := next(numbered, None)):
            position, line = job
            finished[position] = await connection.answer(line)
            while written in finished:
                write(finished.pop(written))
                written += 1
                room.release()
        room.release()

    try:
        async with asyncio.TaskGroup() as group:
            for connection in connections:
                group.create_task(work(connection))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("requests, {task.fields[failed]} failed"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
