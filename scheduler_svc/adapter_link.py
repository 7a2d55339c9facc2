"""The scheduler's end of one replica's adapters: its latest report, and its tasks under way.

The scheduler keeps no record of its own. It passes routers' calls on, and replicas' reports back.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import count

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault, AdapterReply
from octavo_core.protocol.plan import AdapterLoad
from scheduler_svc.core.planner import Planner

GONE = AdapterReply(fault=AdapterFault.UNAVAILABLE, error="The replica has left its scheduler.")


class AdapterLink:
    def __init__(self, planner: Planner) -> None:
        self.report: pb.ReplicaAdapters | None = None
        self.held: frozenset[str] = frozenset()
        self._planner = planner
        self._tasks: asyncio.Queue[pb.AdapterTask | None] = asyncio.Queue()
        self._ids = count()
        self._answered: dict[int, Callable[[AdapterReply], None]] = {}
        self._in_use: frozenset[str] = frozenset()  # as the replica was last told

    def take_report(self, report: pb.ReplicaAdapters) -> None:
        report.replica_id = self._planner.spec.id
        self.report, self.held = report, frozenset(report.held)

    def take_answer(self, answer: pb.AdapterAnswer) -> None:
        self._answered.pop(answer.id)(codec.decode_adapter_reply(answer.reply))

    async def ask(self, task: pb.AdapterTask) -> AdapterReply:
        future: asyncio.Future[AdapterReply] = asyncio.get_running_loop().create_future()
        self._send(task, lambda reply: None if future.done() else future.set_result(reply))
        return await future

    def send_fetches(self) -> None:
        for fetch in self._planner.adapters.take_fetches():
            task = pb.AdapterTask(fetch=codec.encode_adapter_load(fetch))
            self._send(task, partial(self._fetched, fetch))

    def send_in_use(self) -> None:
        """The replica keeps the adapters of requests here, whatever becomes of their names."""
        if (in_use := self._planner.adapters.requests.keys()) != self._in_use:
            self._in_use = frozenset(in_use)
            self._tasks.put_nowait(pb.AdapterTask(in_use=pb.Digests(digests=in_use)))

    def close(self) -> None:
        """Call it once the planner is empty."""
        self._tasks.put_nowait(None)
        while self._answered:
            self._answered.popitem()[1](GONE)

    async def messages(self) -> AsyncIterator[pb.AdapterTask]:
        while (task := await self._tasks.get()) is not None:
            yield task

    def _send(self, task: pb.AdapterTask, answered: Callable[[AdapterReply], None]) -> None:
        task.id = next(self._ids)
        self._answered[task.id] = answered
        self._tasks.put_nowait(task)

    def _fetched(self, fetch: AdapterLoad, reply: AdapterReply) -> None:
        self._planner.adapter_fetched(fetch, reply.error)
