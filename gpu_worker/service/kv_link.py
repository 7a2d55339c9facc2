"""Joins the replica's KV connector to each of its schedulers: queries come down, reports go up.

Queries have a stream of their own, so that they never wait behind a plan.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import grpc
import numpy as np

from gpu_worker.engine import KVConnector
from gpu_worker.service.attachment import Attachment
from gpu_worker.service.step_loop import StepLoop, run_own_plan
from gpu_worker.service.threads import start_daemon
from octavo_core.errors import Unavailable
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import NO_ENTRIES, STATE, KVChanges, KVEntries, KVReport
from octavo_core.protocol.plan import Plan, StepResult, reset_plan
from octavo_core.protocol.replica import ReplicaSpec

logger = logging.getLogger(__name__)

PART_ENTRIES = 2048  # of an inventory in one message, which its scheduler takes in without a pause
_OVERRUN_SECONDS = 0.5  # that a connector gets beyond its time to leave


class KVLink:
    def __init__(self, connector: KVConnector, spec: ReplicaSpec, loop: StepLoop) -> None:
        self._connector = connector
        self._spec = spec
        self._loop = loop
        self._running = 0  # requests
        # A scheduler has a failed request's KV forgotten in the plan that releases its row.
        self._failed_rows: set[int] = set()

    def observe(self, plan: Plan, result: StepResult) -> None:
        """From the steps' thread. Show it every plan that has run, in order."""
        self._running += len(plan.new_requests) - len(plan.released_rows)
        if self._failed_rows:
            self._failed_rows.difference_update(plan.released_rows.tolist())
        for entry in result.errors:
            self._failed_rows.add(plan.rows.item(entry))

    async def attach(self, attachment: Attachment, timeout: float) -> None:
        """Report what the replica holds. No plan may be submitted until this has returned."""
        await self._end_steps()
        self._running = 0
        try:
            async with asyncio.timeout(timeout):
                await _in_thread(partial(self._connector.attach, partial(_send, attachment)))
        except TimeoutError:
            reason = f"A load of KV has not ended in {timeout:g} seconds (--step-timeout)."
            raise Unavailable(reason) from None

    async def answer_queries(self, attachment: Attachment) -> None:
        """For as long as the attachment lasts."""
        with suppress(grpc.aio.AioRpcError):  # the stream of plans ends with it, and has the reason
            async for query in attachment.kv_queries():
                self._connector.ask(codec.decode_kv_query(query))

    async def leave(self, deadline: float) -> None:
        """Neither a step, a disk nor a peer that hangs keeps the worker from exiting."""
        try:
            async with asyncio.timeout(deadline - time.monotonic() + _OVERRUN_SECONDS):
                await self._end_steps()
                seconds = max(0.0, deadline - time.monotonic())
                await _in_thread(partial(self._connector.leave, seconds, self._running > 0))
        except TimeoutError:
            logger.warning("Leaving before all KV has been handed over or saved (--drain-timeout)")

    async def _end_steps(self) -> None:
        """Those of the last scheduler. Afterwards the pool names only what is sound."""
        await asyncio.wrap_future(self._loop.abandon())
        if self._failed_rows:
            reason = "a request failed as its scheduler left, so some may hold NaN"
            logger.warning("The replica forgets its cached blocks: %s", reason)
            await self._forget_pool()
            self._failed_rows.clear()

    async def _forget_pool(self) -> None:
        await run_own_plan(self._loop, _drop_all(self._spec))


def _drop_all(spec: ReplicaSpec) -> Plan:
    """A plan that computes nothing, and takes the name from every block."""
    blocks, none = np.arange(spec.of_attention_rank().num_blocks, dtype=np.int32), NO_ENTRIES
    return reset_plan(
        [
            KVChanges(attention_rank=rank, dropped=blocks, evicted=none, cached=none)
            for rank in range(spec.attention_ranks)
        ]
    )


def _send(attachment: Attachment, report: KVReport) -> None:
    """A connector reports its inventory alone."""
    parts = in_parts(report.inventory, attachment.spec) if report.inventory else [report]
    with suppress(RuntimeError):  # the event loop has closed
        for part in parts:
            if not attachment.closed:
                attachment.send(pb.FromWorker(kv_report=codec.encode_kv_report(part)))


def in_parts(inventory: Sequence[KVEntries], spec: ReplicaSpec) -> Iterator[KVReport]:
    """At least one. Each has some of every attention rank's entries."""
    size = max(1, PART_ENTRIES // len(inventory))
    starts = range(0, max(1, *map(len, inventory)), size)
    by_rank = [_slices(each, starts, spec.snapshot_blocks) for each in inventory]
    for start, parts in zip(starts, zip(*by_rank, strict=True), strict=True):
        yield KVReport(inventory=parts, more_inventory=start != starts[-1])


def _slices(entries: KVEntries, starts: range, snapshot_blocks: int) -> Iterator[KVEntries]:
    end = 0
    for start in starts:
        some = slice(start, start + starts.step)
        groups = entries.groups[some]
        first, end = end, end + int(np.where(groups == STATE, snapshot_blocks, 1).sum())
        yield KVEntries(
            groups=groups,
            names=entries.names[some],
            depths=entries.depths[some],
            block_ids=entries.block_ids[first:end],
        )


async def _in_thread(work: Callable[[], None]) -> None:
    await asyncio.wrap_future(start_daemon("kv-link", work))
