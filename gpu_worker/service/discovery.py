"""Finds the schedulers that answer, however many addresses are stale or dead."""

import asyncio
import logging
import random
from collections.abc import Iterable

import grpc

from octavo_core.errors import StartupError
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol.balance import ReplicaCount
from octavo_core.runtime import rpc
from octavo_core.settings.service import DialSettings, ServiceSettings

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
_STRAGGLER_SECONDS = 0.25  # that the other schedulers get, once one has answered
_MAX_WARNINGS = 1024  # remembered


class Discovery:
    def __init__(self, service: ServiceSettings, dial: DialSettings) -> None:
        self._service = service
        self._names = dial.scheduler_address
        # Those that answered last time. A cached DNS answer can be older, and lack them.
        self._known: set[str] = set()
        self._warnings: dict[str, str] = {}  # the last about each address, which is not repeated

    async def choose(self) -> str:
        """The scheduler with the fewest replicas, of those that answer in this worker's protocol.

        Each name and each address is tried again and again by itself, so none delays another.
        """
        counts: dict[str, ReplicaCount] = {}
        asking: dict[str, asyncio.Task[None]] = {}
        answered = asyncio.Event()

        async def ask(address: str) -> None:
            if count := await self._count(address):
                counts[address] = count
                answered.set()

        def ask_all(addresses: Iterable[str]) -> None:
            for address in addresses:
                if address not in asking or asking[address].done():
                    asking[address] = group.create_task(ask(address))

        async def follow(name: str) -> None:
            while True:
                ask_all(await self._resolve(name))
                await asyncio.sleep(RETRY_SECONDS * random.uniform(0.5, 1.5))

        async with asyncio.TaskGroup() as group:
            ask_all(self._known)
            following = [group.create_task(follow(name)) for name in self._names]
            await answered.wait()
            await asyncio.wait(asking.values(), timeout=_STRAGGLER_SECONDS)
            for task in (*following, *asking.values()):
                task.cancel()
        self._known = set(counts)
        # A scheduler that no router has found is no use yet. Chance breaks ties.
        return min(
            counts, key=lambda a: (not counts[a].routers, counts[a].replicas, random.random())
        )

    async def lighter_than(self, own: str) -> dict[str, int]:
        """The schedulers that `own` should give a replica to, and how many each has."""
        others = await rpc.resolve(self._names) - {own}
        addresses = [own, *others] if others else []
        answers = await asyncio.gather(*map(self._count, addresses))
        counts = {a: count for a, count in zip(addresses, answers, strict=True) if count}
        self._known = {own, *counts}
        if not (ours := counts.get(own)):
            return {}
        return {at: count.replicas for at, count in counts.items() if ours.should_give_to(count)}

    def warn(self, address: str, warning: str) -> None:
        if warning != self._warnings.pop(address, None):
            logger.warning("%s", warning)
        self._warnings[address] = warning
        if len(self._warnings) > _MAX_WARNINGS:
            del self._warnings[next(iter(self._warnings))]

    def forget_warning(self, address: str) -> None:
        self._warnings.pop(address, None)

    async def _resolve(self, name: str) -> set[str]:
        if not (addresses := await rpc.resolve([name])):
            self.warn(name, f"Waiting for a scheduler at {name}: the name has no address")
        return addresses

    async def _count(self, address: str) -> ReplicaCount | None:
        try:
            async with rpc.dial_scheduler(address, self._service) as channel:
                reply = await SchedulerStub(channel).CountReplicas(
                    pb.Empty(),
                    metadata=rpc.token_metadata(self._service),
                    timeout=self._service.heartbeat_timeout,
                )
        except (grpc.aio.AioRpcError, StartupError) as error:
            self.warn(address, f"Cannot use the scheduler at {address}: {explain(error)}")
            return None
        return ReplicaCount.decode(reply)


def explain(error: grpc.aio.AioRpcError | StartupError) -> str:
    if isinstance(error, StartupError):  # the authority's file is read anew, and may be in mid-swap
        return str(error)
    return rpc.version_mismatch(error) or error.details() or error.code().name
