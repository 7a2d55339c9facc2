"""Compiles a grammar for the first time in a child process, under limits on time and memory.

A few hundred bytes of schema can take exponential time, or recurse until native code overflows
its stack. A thread could be neither stopped nor survived; a process can.
"""

import hashlib
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from octavo_core.api.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS
from octavo_core.errors import Overloaded
from octavo_core.runtime.cgroup import available_cores
from octavo_core.structured import sandbox_main

_WAIT_SECONDS = 30  # by the wall clock, for a turn and again for the child
_REMEMBERED = 16_384  # one request may bring a schema for each of hundreds of tools
_verdicts: dict[bytes, str | None] = {}
_turns = threading.BoundedSemaphore(min(4, available_cores()))


def trial_compile(grammar: str) -> str | None:
    """What is wrong with a grammar, as far as can be told without a tokenizer."""
    digest = hashlib.sha256(grammar.encode()).digest()
    with suppress(KeyError):
        return _verdicts[digest]
    if len(_verdicts) >= _REMEMBERED:
        _verdicts.clear()
    _verdicts[digest] = verdict = _run_child(grammar)
    return verdict


def _run_child(grammar: str) -> str | None:
    program = [sys.executable, "-P", sandbox_main.__file__]  # -P: its folder shadows no module
    busy = Overloaded("too many new grammars are being compiled; try again")
    if not _turns.acquire(timeout=_WAIT_SECONDS):
        raise busy
    try:
        child = subprocess.run(
            [*program, str(MAX_COMPILE_SECONDS), str(MAX_COMPILE_BYTES)],
            input=grammar.encode(),
            capture_output=True,
            timeout=_WAIT_SECONDS,
            start_new_session=True,  # Ctrl-C is for the parent
        )
    except subprocess.TimeoutExpired:
        raise busy from None
    finally:
        _turns.release()
    if child.returncode == -signal.SIGPROF:
        return f"is too complex: it takes more than {MAX_COMPILE_SECONDS:g} seconds to compile"
    if child.returncode in (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS):
        return "is too complex: it takes too much memory to compile, or is nested too deeply"
    if child.returncode:
        raise RuntimeError(f"the grammar compiler failed: {child.stderr.decode()[-500:]}")
    return brief_error(child.stdout.decode()) if child.stdout else None


def brief_error(error: str) -> str:
    """One of llguidance's errors, in a line."""
    if error.startswith("NoExtension"):
        return "no text can match it"
    if "oneOf constraints are not supported" in error:
        return "one value could match two branches of oneOf; use anyOf"
    error = error.replace("Unimplemented keys", "these keywords cannot be enforced")
    lines = [line for line in map(str.strip, error.splitlines()) if line]
    # A regex error names its cause last, after quoting the pattern.
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (causes or lines)[0].partition("; following special tokens")[0][:300]
