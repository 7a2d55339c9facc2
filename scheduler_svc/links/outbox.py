"""What waits to go down one of a replica's streams, and the tasks that wait for its answers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Generic, Protocol, TypeVar


class _Numbered(Protocol):
    id: int


Message = TypeVar("Message")
Task = TypeVar("Task", bound=_Numbered)
Reply = TypeVar("Reply")


class Outbox(Generic[Message]):
    def __init__(self) -> None:
        self._queue: asyncio.Queue[Message | None] = asyncio.Queue()

    def put(self, message: Message) -> None:
        self._queue.put_nowait(message)

    def close(self) -> None:
        """The stream ends after what it has been given."""
        self._queue.put_nowait(None)

    async def messages(self) -> AsyncIterator[Message]:
        while (message := await self._queue.get()) is not None:
            yield message


class Tasks(Generic[Task, Reply]):
    """Each is numbered as it is sent, and gets one reply, from the replica or in its place."""

    def __init__(self) -> None:
        self._ids = count()
        self._outbox: Outbox[int] = Outbox()
        self._unsent: dict[int, Task] = {}
        self._answered: dict[int, Callable[[Reply], None]] = {}

    def send(self, task: Task, answered: Callable[[Reply], None] | None = None) -> None:
        task.id = next(self._ids)
        self._unsent[task.id] = task
        if answered:
            self._answered[task.id] = answered
        self._outbox.put(task.id)

    def ask(self, task: Task) -> asyncio.Future[Reply]:
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.send(task, lambda reply: None if future.done() else future.set_result(reply))
        return future

    def has_left(self, task_id: int) -> bool:
        return task_id not in self._unsent

    def answer(self, task_id: int, reply: Reply) -> None:
        """A task that has not left never will. A second reply is dropped."""
        self._unsent.pop(task_id, None)
        if answered := self._answered.pop(task_id, None):
            answered(reply)

    def close(self, reply: Reply) -> None:
        """Give this reply to all that have none."""
        self._outbox.close()
        while self._answered:
            self.answer(next(iter(self._answered)), reply)

    async def messages(self) -> AsyncIterator[Task]:
        async for task_id in self._outbox.messages():
            if task_id in self._unsent:
                yield self._unsent.pop(task_id)
