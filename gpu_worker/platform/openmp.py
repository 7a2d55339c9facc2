"""Keeps PyTorch's idle threads off the cores that the native kernels need. It imports no torch."""

import os


def shorten_spinning() -> None:
    """Call it before PyTorch is imported, which is when OpenMP reads the setting.

    By default its threads spin for about 10 ms after each operation, and pooling has some in every
    step. A thirtieth of that still outlasts the Python between two operations of a model.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
