"""Keeps PyTorch's idle threads off the cores that the native kernels need. It imports no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_SPIN = "GOMP_SPINCOUNT"


def shorten_spinning() -> None:
    """Call it before PyTorch is imported, which is when OpenMP reads the setting.

    By default its threads spin for about 10 ms after each operation, and pooling has some in every
    step. A thirtieth of that still outlasts the Python between two operations of a model.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault(_SPIN, "10000")


@contextmanager
def shortened_spinning() -> Iterator[None]:
    """For a start inside a user's program, whose own subprocesses should not inherit it."""
    was_set = _SPIN in os.environ
    shorten_spinning()
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_SPIN, None)
