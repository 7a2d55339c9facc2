"""A thread pool in which one API key's jobs do not hold up another's."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_Job = tuple[Future[Any], Callable[[], Any]]
_Queue = OrderedDict[Future[Any], Callable[[], Any]]


class FairPool:
    """A tenant has at most `share` jobs among the `threads`, and the rest in a queue of its own.

    If there are more busy tenants than the threads can hold, they take turns.
    """

    def __init__(self, name: str, *, threads: int, share: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)  # they start when first needed
        self._size = threads
        self._share = share
        self._lock = Lock()
        self._started: Counter[str] = Counter()
        self._waiting: defaultdict[str, _Queue] = defaultdict(OrderedDict)

    def submit(self, tenant: str, function: Callable[[*Args], T], *args: *Args) -> Future[T]:
        """A job that is cancelled before its turn never runs, and its arguments are let go."""
        future: Future[T] = Future()
        work = partial(function, *args)
        with self._lock:
            if self._started[tenant] < self._share:
                self._threads.submit(self._run, tenant, (future, work))
                self._started[tenant] += 1
            else:
                self._waiting[tenant][future] = work
                future.add_done_callback(partial(self._forget, tenant))
        return future

    def close(self) -> None:
        """Drop the jobs that have not started."""
        with self._lock:
            waiting, self._waiting = self._waiting, defaultdict(OrderedDict)
            self._threads.shutdown(wait=False, cancel_futures=True)
        for jobs in waiting.values():
            for future in jobs:
                future.cancel()

    def _forget(self, tenant: str, future: Future[Any]) -> None:
        with self._lock:
            if jobs := self._waiting.get(tenant):
                jobs.pop(future, None)

    def _run(self, tenant: str, job: _Job | None) -> None:
        while job:
            future, work = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            job = self._next(tenant)

    def _next(self, tenant: str) -> _Job | None:
        """The tenant's next job, for this thread. It goes to the back if others wait for one.

        `malloc` keeps what a thread has freed for that thread. If one tenant's large jobs went
        round all the threads, the process would grow by a job's peak for each.
        """
        with self._lock:
            if jobs := self._waiting.get(tenant):
                if self._started.total() <= self._size:
                    return jobs.popitem(last=False)
                self._threads.submit(self._run, tenant, jobs.popitem(last=False))
                return None
            self._waiting.pop(tenant, None)
            self._started[tenant] -= 1
            if not self._started[tenant]:
                del self._started[tenant]
            return None
