"""Runs a batch: many requests in flight, results written in order, memory bounded."""

import asyncio
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

from rich import progress
from rich.console import Console

from octavo.batch.connection import Connection
from octavo.batch.lines import Line, model_names, read_lines
from octavo.batch.results import BatchTotals, Record, ResultFile
from octavo.batch.server import MAX_MODELS, Server
from octavo_core.errors import OctavoError

# Results wait in memory for a slow request ahead of them, but only this many for each connection.
LOOKAHEAD = 16
MAX_OPEN_BYTES = 256 << 20  # of the lines with no result written yet, which may hold images


def run_batch(
    input_path: Path,
    output_path: Path,
    *,
    server: str | Callable[[], AbstractContextManager[str]],
    api_key: str | None = None,
    concurrency: int = 64,
    overwrite: bool = False,
    retry_failed: bool = False,
) -> BatchTotals:
    """Answers every request of the input that the output does not answer yet.

    `server` is a URL, or starts a server and yields its URL. It is not called until the files
    have been checked, nor if no work is left. With `retry_failed`, an error is no answer.
    """
    if concurrency < 1:
        raise OctavoError(f"--concurrency must be at least 1, not {concurrency}.")
    try:
        with ExitStack() as stack:
            source = _rereadable(input_path, output_path, stack)
            total = sum(1 for _ in read_lines(source))
            if not total:
                raise OctavoError(f"{input_path} holds no requests.")
            lines: Iterator[Line] = stack.enter_context(closing(read_lines(source)))
            results = stack.enter_context(closing(ResultFile(output_path)))
            if not overwrite:
                results.skip_answered(lines)
            if retries := results.summary.failed if retry_failed else 0:
                stack.callback(results.merge_journal)
                failed = stack.enter_context(closing(results.failed_among(read_lines(source))))
                lines = chain(failed, lines)
            if left := total - results.summary.skipped + retries:
                url = server if isinstance(server, str) else stack.enter_context(server())
                target = Server(url, api_key, partial(model_names, source, MAX_MODELS))
                asyncio.run(_run(lines, total, retries, results, target, min(concurrency, left)))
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
    retries: int,
    results: ResultFile,
    server: Server,
    concurrency: int,
) -> None:
    """The first `retries` of the lines have failed before."""
    async with AsyncExitStack() as stack:
        connections = [Connection(server) for _ in range(concurrency)]
        for connection in connections:
            stack.push_async_callback(connection.close)
        await server.check()
        results.discard_rest()
        bar, summary = stack.enter_context(_progress_bar(server.console)), results.summary
        done, failed = summary.skipped - retries, summary.failed - retries
        task = bar.add_task("", total=total, completed=done, failed=failed)

        def write(record: Record) -> None:
            nonlocal retries
            if retries:
                retries -= 1
                results.replace_failed(record)
            else:
                results.write(record)
            bar.update(task, advance=1, failed=summary.failed - retries)

        try:
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(server.watch())
                await _answer_in_order(lines, connections, write)
                watching.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _answer_in_order(
    lines: Iterator[Line],
    connections: list[Connection],
    write: Callable[[Record], None],
) -> None:
    numbered = enumerate(lines)
    sizes: deque[int] = deque()  # of the lines that have been read and not written
    progressed = asyncio.Event()
    finished: dict[int, Record] = {}
    written = 0

    async def next_job() -> tuple[int, Line] | None:
        while len(sizes) >= LOOKAHEAD * len(connections) or sum(sizes) >= MAX_OPEN_BYTES:
            progressed.clear()
            await progressed.wait()
        if job := next(numbered, None):
            sizes.append(sys.getsizeof(job[1].text))
        return job

    async def work(connection: Connection) -> None:
        nonlocal written
        while job := await next_job():
            position = job[0]
            finished[position] = await connection.answer(job[1])
            del job  # or each idle connection would keep its last line
            while written in finished:
                write(finished.pop(written))
                written += 1
                sizes.popleft()
                progressed.set()

    try:
        async with asyncio.TaskGroup() as group:
            for connection in connections:
                group.create_task(work(connection))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _progress_bar(console: Console) -> progress.Progress:
    return progress.Progress(
        *[progress.BarColumn()] * console.is_terminal,
        progress.MofNCompleteColumn(),
        progress.TextColumn("requests, {task.fields[failed]} failed"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
    )
