"""The output file, which is also the record of how far a run has come.

Results are written in the order of the requests. So the file is always the answer to a prefix of
the input, and resuming is reading both side by side, with nothing to remember.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.batch.lines import ID_PREFIX, Line
from octavo_core.errors import OctavoError

Record = dict[str, Any]
RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()


@dataclass(slots=True)
class BatchTotals:
    """Counts over the whole output file."""

    succeeded: int = 0
    failed: int = 0
    skipped: int = 0  # those of the two that an earlier run had already written

    def count(self, record: Record) -> None:
        if record.get("error"):
            self.failed += 1
        else:
            self.succeeded += 1

    def __str__(self) -> str:
        earlier = f" ({self.skipped} from an earlier run)" if self.skipped else ""
        return f"{self.succeeded} succeeded, {self.failed} failed{earlier}."


def make_record(
    line: Line,
    custom_id: str | int | None,
    response: Record | None,
    failure: tuple[str, str] | None = None,
) -> Record:
    """A line of OpenAI's batch output. `failure` is a code and a message."""
    error = None
    if failure:
        code, message = failure
        error = {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
    return {"id": line.id, "custom_id": custom_id, "response": response, "error": error}


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.summary = BatchTotals()
        self._path = path
        self._file = path.open("ab")
        self._kept_bytes = 0
        if sys.platform != "win32" and path.is_file():
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                raise OctavoError(f"Another run is writing {path}.") from None

    def skip_answered(self, lines: Iterator[Line]) -> None:
        """Takes from `lines` those whose results an earlier run has written."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as earlier:
            for number, written in enumerate(earlier, 1):
                cut_off = not written.endswith(b"\n")
                if cut_off and RECORD_START.startswith(written[: len(RECORD_START)]):
                    break
                line, record = next(lines, None), _parse_record(written)
                if line is None or record.get("id") != line.id:
                    raise OctavoError(
                        f"Line {number} of {self._path} is not a result for this input; "
                        "choose another output file, or pass --overwrite."
                    )
                self._kept_bytes += len(written)
                self.summary.count(record)
                self.summary.skipped += 1

    def discard_rest(self) -> None:
        """Drops whatever `skip_answered` has not accepted."""
        if self._path.is_file():
            self._file.truncate(self._kept_bytes)

    def write(self, record: Record) -> None:
        text = json.dumps(record, ensure_ascii=False) + "\n"
        self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()
        self.summary.count(record)

    def close(self) -> None:
        self._file.close()


def _parse_record(written: bytes) -> Record:
    try:
        record = json.loads(written)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
