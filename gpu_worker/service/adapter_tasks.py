"""Joins the replica's adapters to its scheduler: tasks come down, answers and reports go up.

They have a stream of their own, so that the plans' stream carries only plans.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import grpc

from gpu_worker.service.adapter_library import AdapterLibrary
from gpu_worker.service.attachment import Attachment
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterReply

_EXPIRY_SECONDS = 1.0
_REPORT_SECONDS = 0.1  # between reports, each of which is whole, unless an answer needs one

_under_way: set[asyncio.Task[None]] = set()  # a read is finished even if its scheduler goes


async def serve_adapters(library: AdapterLibrary, attachment: Attachment) -> None:
    """For as long as the attachment lasts."""
    library.changed.set()  # it may have, since the replica was announced
    reporting = asyncio.create_task(_keep_reporting(library, attachment))
    try:
        async for task in attachment.adapter_tasks():
            if task.HasField("in_use"):
                library.in_use = frozenset(task.in_use.digests)
            elif work := _work(library, task):
                answering = asyncio.create_task(_answer(library, attachment, task.id, work))
                _under_way.add(answering)
                answering.add_done_callback(_under_way.discard)
    except grpc.aio.AioRpcError:
        pass  # the stream of plans ends with it, and has the reason
    finally:
        reporting.cancel()
        library.expire()  # which notes that they were wanted until now
        library.in_use = frozenset()


def _work(library: AdapterLibrary, task: pb.AdapterTask) -> Awaitable[AdapterReply] | None:
    match task.WhichOneof("kind"):
        case "read":
            return library.read(task.read.name, task.read.path)
        case "change":
            return library.change(codec.decode_adapter_change(task.change).specs)
        case "fetch":
            return library.fetch(codec.decode_adapter_load(task.fetch))
    return None


async def _answer(
    library: AdapterLibrary, attachment: Attachment, task_id: int, work: Awaitable[AdapterReply]
) -> None:
    reply = codec.encode_adapter_reply(await work)
    _report(library, attachment)
    attachment.send(pb.FromWorker(adapter_answer=pb.AdapterAnswer(id=task_id, reply=reply)))


async def _keep_reporting(library: AdapterLibrary, attachment: Attachment) -> None:
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(library.changed.wait(), _EXPIRY_SECONDS)
        library.expire()
        _report(library, attachment)
        await asyncio.sleep(_REPORT_SECONDS)


def _report(library: AdapterLibrary, attachment: Attachment) -> None:
    if library.changed.is_set() and not attachment.closed:
        library.changed.clear()
        report = codec.encode_adapters(library.report(attachment.spec.id))
        attachment.send(pb.FromWorker(adapters=report))
