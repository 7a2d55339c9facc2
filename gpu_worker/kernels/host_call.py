"""A way for a forward pass to run Python, such as a collective, even when it is replayed."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

HostFunction = Callable[[Tensor], Tensor]

# While the native backend records a step, this takes the calls in place of running them.
recorder: ContextVar[Callable[[HostFunction, Tensor, int | None], Tensor] | None] = ContextVar(
    "recorder", default=None
)


def on_host(function: HostFunction, x: Tensor, columns: int | None = None) -> Tensor:
    """`function(x)`, which works in place or, given `columns`, returns a new [rows, columns]."""
    record = recorder.get()
    return record(function, x, columns) if record else function(x)
