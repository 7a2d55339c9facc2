"""Joins the replica's KV connector to its scheduler: queries come down, and reports go up.

Queries have a stream of their own, so that they never wait behind a plan.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Thread

import grpc

from gpu_worker.engine import KVConnector
from gpu_worker.service.attachment import Attachment
from octavo_core.errors import Unavailable
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVReport

logger = logging.getLogger(__name__)

_OVERRUN_SECONDS = 0.5  # that a connector gets beyond its time to leave


async def attach_kv(connector: KVConnector, attachment: Attachment, timeout: float) -> None:
    """Report what the replica holds. No plan may run until this has returned."""
    try:
        await _call(partial(connector.attach, partial(_send, attachment)), timeout)
    except TimeoutError:
        reason = f"A load of KV has not ended in {timeout:g} seconds (--step-timeout)."
        raise Unavailable(reason) from None


async def answer_queries(connector: KVConnector, attachment: Attachment) -> None:
    """For as long as the attachment lasts."""
    with suppress(grpc.aio.AioRpcError):  # the stream of plans ends with it, and has the reason
        async for query in attachment.kv_queries():
            connector.ask(codec.decode_kv_query(query))


async def leave(connector: KVConnector, seconds: float, awaits_peers: bool) -> None:
    """A disk that hangs does not keep the worker from exiting."""
    try:
        await _call(partial(connector.leave, seconds, awaits_peers), seconds + _OVERRUN_SECONDS)
    except TimeoutError:
        logger.warning("Leaving, though not all KV has been handed over or saved (--drain-timeout)")


def _send(attachment: Attachment, report: KVReport) -> None:
    if not attachment.closed:
        with suppress(RuntimeError):  # the event loop has closed
            attachment.send(pb.FromWorker(kv_report=codec.encode_kv_report(report)))


async def _call(work: Callable[[], None], timeout: float) -> None:
    """Unlike with `asyncio.to_thread`, the process can exit while it runs."""
    ended: Future[None] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    Thread(target=run, name="kv-link", daemon=True).start()
    await asyncio.wait_for(asyncio.wrap_future(ended), timeout)
