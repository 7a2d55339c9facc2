"""Vectors that have come back to the host, as a `StepResult` holds them."""

from collections.abc import Sequence

import numpy as np

from gpu_worker.platform.copies import Array
from octavo_core.protocol.request import Floats

NOT_FINITE = "the model's output for this input is not finite"


def by_entry(entries: Sequence[int], vectors: Array) -> tuple[dict[int, Floats], dict[int, str]]:
    """The vectors, copied out of pinned memory, and the errors of the entries that have none."""
    found = list(zip(entries, vectors.copy(), np.isfinite(vectors).all(axis=1), strict=True))
    pooled = {entry: vector for entry, vector, finite in found if finite}
    return pooled, {entry: NOT_FINITE for entry, _, finite in found if not finite}
