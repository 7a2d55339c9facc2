"""A way for a forward pass to run Python, such as a collective, even when it is replayed."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from torch import Tensor

HostFunction = Callable[..., Tensor]
Record = Callable[[HostFunction, Tensor, int | None, Sequence[Tensor]], Tensor]

# While the native backend records a step, this takes the calls in place of running them.
recorder: ContextVar[Record | None] = ContextVar("recorder", default=None)


def on_host(
    function: HostFunction, x: Tensor, columns: int | None = None, beside: Sequence[Tensor] = ()
) -> Tensor:
    """`function(x, *beside)`, which works in place or, given `columns`, returns [rows, columns].

    The tensors `beside` have a row for each of x's.
    """
    record = recorder.get()
    return record(function, x, columns, beside) if record else function(x, *beside)
