"""Compiles a grammar for the first time in a child process, under limits on time and memory.

A few hundred bytes of schema can take exponential time, or recurse until native code overflows
its stack. A thread could be neither stopped nor survived; a process can.
"""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import BoundedSemaphore

from octavo_core.api.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS
from octavo_core.api.private_cache import PrivateCache, current_owner
from octavo_core.errors import Overloaded
from octavo_core.runtime.cgroup import available_cores
from octavo_core.structured import sandbox_main

_WAIT_SECONDS = 30  # by the wall clock, for a turn and again for the child
_verdicts = PrivateCache[str | None](2048)  # a request may bring a schema for each of 512 tools
# Children at once. Those of one API key leave turns, and cores, for the others.
_KEY_TURNS = max(1, min(4, available_cores() // 2))
_turns = BoundedSemaphore(_KEY_TURNS + 3)
_key_turns: dict[str, BoundedSemaphore] = {}


def trial_compile(grammar: str) -> str | None:
    """What is wrong with a grammar, as far as can be told without a tokenizer."""
    return _verdicts.get(grammar, partial(_run_child, grammar))


def _busy() -> Overloaded:
    return Overloaded("too many new grammars are being compiled; try again")


@contextmanager
def _turn(turns: BoundedSemaphore) -> Iterator[None]:
    if not turns.acquire(timeout=_WAIT_SECONDS):
        raise _busy()
    try:
        yield
    finally:
        turns.release()


def _run_child(grammar: str) -> str | None:
    program = [sys.executable, "-P", sandbox_main.__file__]  # -P: its folder shadows no module
    own_turns = _key_turns.setdefault(current_owner().tenant, BoundedSemaphore(_KEY_TURNS))
    try:
        with _turn(own_turns), _turn(_turns):
            child = subprocess.run(
                [*program, str(MAX_COMPILE_SECONDS), str(MAX_COMPILE_BYTES)],
                input=grammar.encode(),
                capture_output=True,
                timeout=_WAIT_SECONDS,
                start_new_session=True,  # Ctrl-C is for the parent
            )
    except subprocess.TimeoutExpired:
        raise _busy() from None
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
