"""The program that `sandbox` runs: a grammar on standard input, its faults on the output.

Its arguments are the seconds and the bytes that it may use. It imports nothing of Octavo, so it
starts quickly and runs however Octavo was put on the import path.
"""

import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2 << 20  # no more than any thread that a worker will use the grammar on


def faults(grammar: str) -> list[str]:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():  # perhaps only for naming a special token, which is not checked here
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        return [each for each in messages if failed or not each.startswith("no tokenizer")]
    matcher.compute_bitmask()  # some of the work is put off until now
    return matcher.get_grammar_warnings()  # each is a part that would go unenforced


def main(seconds: float, memory: int) -> None:
    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, and a tighter one cannot be raised
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    # Processor time, so that a busy machine gives the same verdict. The signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        sys.stdout.buffer.write("\n".join(thread.submit(faults, grammar).result()).encode())


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
