"""Threads that touch the disk for callers who must never hang with it.

A read or write on a dead disk cannot be interrupted. So it runs in a thread that can be left
behind, even at exit, which those of a `ThreadPoolExecutor` cannot.
"""

import logging
import time
from collections.abc import Callable, Sequence
from queue import Empty, Queue
from threading import Event, Lock, Thread

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 4.0  # for a whole call, so that a slow disk holds nobody longer than a dead one
TICK_SECONDS = 1.0


class Task:
    """Once it is `abandoned`, its caller's buffers are in other use. `lock` holds that off."""

    def __init__(self, work: Callable[["Task"], None]) -> None:
        self.work = work
        self.lock, self.done = Lock(), Event()
        self.abandoned = False
        self.deadline = time.monotonic() + PATIENCE_SECONDS


class DiskThreads:
    def __init__(self, name: str, count: int, tick: Callable[[Task], None] | None = None) -> None:
        """`tick` runs now and then, between tasks."""
        self._tasks: Queue[Task | None] = Queue()
        self._running: list[Task | None] = [None] * count
        self._tick = tick
        self._lock, self._closed = Lock(), False
        for place in range(count):
            Thread(target=self._serve, args=(place,), name=name, daemon=True).start()

    def hung(self) -> bool:
        return any(task and task.deadline <= time.monotonic() for task in self._running)

    def run(self, works: Sequence[Callable[[Task], None]], extra_seconds: float = 0.0) -> None:
        """Returns when all are done, or abandons them."""
        tasks = [Task(work) for work in works]
        with self._lock:
            if self._closed or self.hung():
                return
            for task in tasks:
                self._tasks.put(task)
        try:
            for task in tasks:
                task.done.wait(task.deadline + extra_seconds - time.monotonic())
        finally:
            for task in tasks:
                with task.lock:
                    task.abandoned = True

    def close(self, last: Callable[[Task], None] = lambda _: None) -> None:
        """`last` is never abandoned: it runs whenever the disk answers again."""
        task = Task(last)
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for each in (task, *[None] * len(self._running)):
                self._tasks.put(each)
        if not self.hung():
            task.done.wait(PATIENCE_SECONDS)

    def _serve(self, place: int) -> None:
        due = time.monotonic() + TICK_SECONDS
        while True:
            try:
                task = self._tasks.get(timeout=TICK_SECONDS if self._tick else None)
            except Empty:
                pass
            else:
                if task is None:
                    return
                self._do(place, task)
                del task  # and with it the caller's buffers
            if self._tick and not self._closed and time.monotonic() >= due:
                self._do(place, Task(self._tick))
                due = time.monotonic() + TICK_SECONDS

    def _do(self, place: int, task: Task) -> None:
        self._running[place] = task
        try:
            if not task.abandoned:
                task.work(task)
        except Exception:
            logger.exception("The disk tier failed at a task, which costs only misses.")
        finally:
            self._running[place] = None
            task.done.set()
