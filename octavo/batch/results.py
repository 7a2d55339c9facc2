"""The output file, which is also the record of how far a run has come.

Results are written in the order of the requests. So the file is always the answer to a prefix of
the input, and resuming is reading both side by side, with nothing to remember.

A failed line that is tried again has its place in the middle. Its new result goes to a journal
beside the file, and a copy with both replaces the file at the end of the run, or at the start of
the next. So wherever a run is killed, the file is whole and no result is lost.
"""

import json
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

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
        self._file = _open_locked(path)
        self._kept_bytes = 0
        self._earlier = 0  # results that were there before this run
        self._target = path.resolve()  # a link stays a link
        self._journal_path = self._target.with_name(f"{self._target.name}.octavo-journal")
        self._journal: BinaryIO | None = None

    def skip_answered(self, lines: Iterator[Line]) -> None:
        """Takes from `lines` those whose results an earlier run has written."""
        if not self._path.is_file():
            return
        self.merge_journal()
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
                self.summary.skipped = self._earlier = number

    def failed_among(self, lines: Iterator[Line]) -> Generator[Line, None, None]:
        """Of the lines that `skip_answered` took, those whose results are errors."""
        with self._path.open("rb") as earlier:
            for _, line, written in zip(range(self._earlier), lines, earlier, strict=False):
                if _parse_record(written).get("error"):
                    yield line

    def discard_rest(self) -> None:
        """Drops whatever `skip_answered` has not accepted."""
        if self._path.is_file():
            self._journal_path.unlink(missing_ok=True)
            self._file.truncate(self._kept_bytes)

    def write(self, record: Record) -> None:
        _append(self._file, record)
        self.summary.count(record)

    def replace_failed(self, record: Record) -> None:
        """Call it in the order of the lines. The file shows it after `merge_journal`."""
        self._journal = self._journal or _create_like(self._journal_path, self._target)
        _append(self._journal, record)
        self.summary.failed -= 1
        self.summary.skipped -= 1
        self.summary.count(record)

    def merge_journal(self) -> None:
        """It may be cut short at any point and done again."""
        if self._journal:
            self._journal.close()
        if not (self._path.is_file() and self._journal_path.is_file()):
            return
        merged = self._journal_path.with_suffix(".octavo-merge")
        try:
            with _create_like(merged, self._target) as copy:
                copy.writelines(_merge(self._target, self._journal_path))
                copy.flush()
                os.fsync(copy.fileno())
        except OSError:
            merged.unlink(missing_ok=True)  # it may be what has filled the disk
            raise
        with closing(self._file):
            if sys.platform == "win32":  # it replaces no file that is open
                self._file.close()
            merged.replace(self._target)
            self._file = _open_locked(self._path)
        self._journal_path.unlink()

    def close(self) -> None:
        self._file.close()


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("ab")
    if sys.platform == "win32" or not path.is_file():
        return file
    import fcntl

    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or a merge has replaced it
            return file
    file.close()
    raise OctavoError(f"Another run is writing {path}.")


def _create_like(path: Path, model: Path) -> BinaryIO:
    """With the same permissions, since it holds the same replies."""
    file = path.open("wb")
    shutil.copymode(model, path)
    return file


def _append(file: BinaryIO, record: Record) -> None:
    text = json.dumps(record, ensure_ascii=False) + "\n"
    file.write(text.encode(errors="backslashreplace"))
    file.flush()


def _merge(results: Path, journal: Path) -> Iterator[bytes]:
    with results.open("rb") as older, journal.open("rb") as entries:
        newer = ((_parse_record(each).get("id"), each) for each in entries if each.endswith(b"\n"))
        entry = next(newer, None)
        for written in older:
            if entry and entry[0] and (record := _parse_record(written)).get("id") == entry[0]:
                yield entry[1] if record.get("error") else written
                entry = next(newer, None)
            else:
                yield written


def _parse_record(written: bytes) -> Record:
    try:
        record = json.loads(written)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
