"""Vectors that have come back to the host, as a `StepResult` holds them."""

from collections.abc import Sequence

import numpy as np

from gpu_worker.platform.copies import Array
from octavo_core.protocol.request import Floats

NOT_FINITE = "the model's output for this input is not finite"


def by_entry(entries: Sequence[int], vectors: Array) -> tuple[dict[int, Floats], dict[int, str]]:
    """The vectors, copied out of pinned memory, and the errors of the entries that have none."""
    sound = np.flatnonzero(np.isfinite(vectors).all(axis=1)).tolist()
    pooled = {entries[at]: vector for at, vector in zip(sound, vectors[sound], strict=True)}
    return pooled, {entry: NOT_FINITE for entry in entries if entry not in pooled}
