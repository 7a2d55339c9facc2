"""Finds the zeros that an unfinished download leaves in a file that was given its full size first.

Such a file has a valid header. Real weights have zeros too: rows that pad a vocabulary, or a
whole matrix that a merge has switched off. But those end with their matrix, and a gap does not.
"""

import json
import os
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from octavo_core.errors import StartupError

_PROBE_BYTES = 64
_PROBES = 8  # spread over a stretch of a matrix
_BETWEEN_BYTES = 1 << 16


class StoredSpan(NamedTuple):
    """Where a matrix lies."""

    start: int  # in the file
    end: int
    name: str


def refuse_unwritten(file: Path) -> None:
    """For a safetensors file whose header is valid."""
    with file.open("rb") as stored:
        header = stored.read(int.from_bytes(stored.read(8), "little"))
    refuse_gaps(file, _matrices(header))


def refuse_gaps(file: Path, matrices: list[StoredSpan]) -> None:
    """Reads a few bytes of each matrix."""
    with file.open("rb") as stored:
        gap = _find_gap(stored.fileno(), sorted(m for m in matrices if _can_be_probed(m)))
    if gap:
        raise StartupError(
            f"{file} has a run of zeros at {gap.name}, as an unfinished download leaves; "
            "download it again."
        )


def _matrices(header: bytes) -> list[StoredSpan]:
    found, data = [], 8 + len(header)
    for name, tensor in json.loads(header).items():
        if name.endswith(("weight", "_packed", "_blocks")) and len(tensor["shape"]) > 1:
            start, end = tensor["data_offsets"]
            found.append(StoredSpan(data + start, data + end, name))
    return found


def _can_be_probed(matrix: StoredSpan) -> bool:
    return matrix.end - matrix.start >= _PROBE_BYTES


def _find_gap(descriptor: int, matrices: list[StoredSpan]) -> StoredSpan | None:
    def is_zero(matrix: StoredSpan, share: float) -> bool:
        """Whether the last share of it is, going by probes."""
        last = matrix.end - _PROBE_BYTES
        stride = int(share * (last - matrix.start)) // _PROBES
        places = (last - probe * stride for probe in range(_PROBES + 1))
        return not any(any(os.pread(descriptor, _PROBE_BYTES, place)) for place in places)

    def is_blank(start: int, end: int) -> bool:
        """Whether the tensors between two matrices are zeros too, going by their first bytes."""
        return not any(os.pread(descriptor, min(end - start, _BETWEEN_BYTES), start))

    for matrix, following in pairwise(matrices):
        runs_on = is_zero(matrix, 0) and is_blank(matrix.end, following.start)
        if runs_on and is_zero(following, 1) and not is_zero(matrix, 1):
            return matrix
    if not matrices or not is_zero(last := matrices[-1], 1 / 4):
        return None
    is_switched_off = is_zero(last, 1) and not all(is_zero(m, 1) for m in matrices[-2:])
    return None if is_switched_off or not is_blank(last.end, os.fstat(descriptor).st_size) else last
