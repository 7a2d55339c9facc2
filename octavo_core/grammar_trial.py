"""Compiles a grammar for the first time in a child process, under limits on time and memory.

A few hundred bytes of schema can take exponential time, or recurse until native code overflows
its stack. A thread could be neither stopped nor survived; a process can. This file is also the
child's program, so it imports little.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

from octavo_core.errors import Overloaded
from octavo_core.limits import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_SECONDS

_WAIT_SECONDS = 30  # by the wall clock, for a turn and again for the child
_STACK_BYTES = 2 << 20  # no more than any thread that a worker will use the grammar on
_turns = threading.BoundedSemaphore(min(4, os.cpu_count() or 1))


def trial_compile(grammar: str) -> str | None:
    """What is wrong with a grammar, as far as can be told without a tokenizer."""
    busy = Overloaded("too many new grammars are being compiled; try again")
    if not _turns.acquire(timeout=_WAIT_SECONDS):
        raise busy
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],  # -P: no imports from the working directory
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
        return f"is too complex: it takes more than {MAX_GRAMMAR_SECONDS:g} seconds to compile"
    if child.returncode in (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS):
        return "is too complex: it takes too much memory to compile, or is nested too deeply"
    if child.returncode:
        raise RuntimeError(f"the grammar compiler failed: {child.stderr.decode()[-500:]}")
    return child.stdout.decode() or None


def _compile(grammar: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():  # perhaps only for naming a special token, which is not checked here
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        warnings = [message for message in messages if not message.startswith("no tokenizer")]
        return "\n".join(messages if failed else warnings)
    matcher.compute_bitmask()  # some of the work is put off until now
    return "\n".join(matcher.get_grammar_warnings())  # each is a part that would go unenforced


def _main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, and a tighter one cannot be raised
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_GRAMMAR_BYTES, MAX_GRAMMAR_BYTES))
    # Processor time, so that a busy machine gives the same verdict. The signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, MAX_GRAMMAR_SECONDS)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write(thread.submit(_compile, grammar).result().encode())


if __name__ == "__main__":
    _main()
