"""gRPC's blocking calls, made safe from Ctrl-C.

A `KeyboardInterrupt` that is raised inside gRPC can leave one of its locks held, and every later
call on that channel then hangs. So it cancels the call, and is raised once gRPC has returned.
That takes wrapping Python's SIGINT handler, which displaces any handler that C code has set.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


class BlockingCall:
    """It holds the only reference to gRPC's call, whose finaliser takes a lock too."""

    def __init__(self) -> None:
        self._call: Any = None

    def start(self, start: Callable[[], Any]) -> None:
        with deferred_interrupt():
            self._call = start()

    def wait(self, read: Callable[[Any], T]) -> T:
        with deferred_interrupt(self._call.cancel):
            return read(self._call)

    def close(self) -> None:
        """gRPC lets a call run on when its reader has left."""
        with deferred_interrupt():
            if self._call is not None:
                self._call.cancel()
            self._call = None


def interrupt_handler() -> Callable[[int, FrameType | None], object] | None:
    """The Python code that Ctrl-C would run on this thread, if any."""
    handler = signal.getsignal(signal.SIGINT) if current_thread() is main_thread() else None
    return handler if callable(handler) else None


@contextmanager
def deferred_interrupt(wake: Callable[[], object] = lambda: None) -> Iterator[None]:
    """What SIGINT's handler raises within the block is raised at its end, and `wake` is called."""
    if (handler := interrupt_handler()) is None:
        yield
        return
    raised: list[BaseException] = []
    has_ended = False

    def defer(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if has_ended:  # the handler has saved this function as the one to go back to
                raise
            raised.append(error)
            wake()

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is defer:  # the handler may have set another
            signal.signal(signal.SIGINT, handler)
        has_ended = True
        if raised:
            raise raised.pop() from None
