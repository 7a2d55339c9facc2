"""Blocking work on a thread that does not keep the process from exiting."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def start_daemon(name: str, work: Callable[[], None]) -> Future[None]:
    """Unlike with `asyncio.to_thread`, the process can exit while it runs."""
    ended = running_future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    Thread(target=run, name=name, daemon=True).start()
    return ended


def running_future() -> Future[None]:
    """Its thread can give it a result even if the task that waits has been cancelled."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
