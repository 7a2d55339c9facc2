"""The scheduler's end of the images that one replica prepares: for routers, and for its planner."""

import asyncio
from dataclasses import replace
from functools import partial
from itertools import takewhile

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.images import PREPARE_SECONDS, REPLICA_GONE, ImageFile, ImageReply
from scheduler_svc.core.planner import Planner
from scheduler_svc.links.outbox import Tasks

_LATE = ImageReply(error=f"was not decoded within {PREPARE_SECONDS:g} s", unavailable=True)


class ImageLink:
    def __init__(self, planner: Planner) -> None:
        self.tasks: Tasks[pb.ImageTask, ImageReply] = Tasks()
        self._planner = planner
        self._now = 0.0  # the seconds that it has been told of
        self._asked_at: dict[int, float] = {}  # by unanswered task, the oldest first

    def ask(self, file: ImageFile, tenant: str) -> asyncio.Future[ImageReply]:
        future = self.tasks.ask(task := _task(file, tenant))
        self._asked_at[task.id] = self._now
        return future

    def send_tasks(self) -> None:
        for file, tenant in self._planner.images.take_tasks():
            task = _task(file, tenant)
            self.tasks.send(task, partial(self._planner.image_prepared, file.digest))
            self._asked_at[task.id] = self._now

    def take_answer(self, answer: pb.ImageAnswer) -> None:
        self._asked_at.pop(answer.id, None)
        self.tasks.answer(answer.id, codec.decode_image_reply(answer.reply))

    def tick(self, seconds: float) -> bool:
        """Let time pass. Returns whether it has given up on a task, so a request may have ended."""
        self._now += seconds
        asked_at, oldest = self._asked_at, self._now - PREPARE_SECONDS
        late = list(takewhile(lambda each: asked_at[each] < oldest, asked_at))
        self._give_up(late, _LATE, harmed=True)
        return bool(late)

    def close(self, *, lost: bool) -> None:
        """Call it once the planner is empty."""
        self._give_up(list(self._asked_at), REPLICA_GONE, harmed=lost)
        self.tasks.close(REPLICA_GONE)

    def _give_up(self, task_ids: list[int], reply: ImageReply, *, harmed: bool) -> None:
        for task_id in task_ids:
            del self._asked_at[task_id]
            suspect = harmed and self.tasks.has_left(task_id)
            self.tasks.answer(task_id, replace(reply, suspect=suspect))


def _task(file: ImageFile, tenant: str) -> pb.ImageTask:
    task = pb.ImageTask(tenant=tenant)
    task.file.digest, task.file.data = file.digest, file.data  # in place, to save two copies
    return task
