"""Grammar matchers, prepared in threads beside the steps, as the plans' `MatcherTask`s ask.

Copies of a matcher share its lexer: its lock, its states and its failures. So a compilation serves
one call and no other, and one thread at a time works for a call.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Queue
from threading import Event, Lock

from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from gpu_worker.platform.copies import Array
from octavo_core.api.limits import MAX_MASK_SECONDS
from octavo_core.protocol.plan import MatcherTask
from octavo_core.runtime.cgroup import available_cores
from octavo_core.runtime.fair_pool import FairPool
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from octavo_core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

KEYS_AT_ONCE = 8  # that can each have their whole share of the threads
# A plan that computes nothing is answered when a task ends, or after this long.
POLL_SECONDS = 0.05
_REPLAY_SECONDS = 0.0005  # between pauses, since llguidance keeps the GIL while it takes a token

TOO_SLOW = (
    f"the grammar failed: it takes over {MAX_MASK_SECONDS:g} s to find which tokens may come next"
)


class GrammarCompiler:
    """With no tokenizer, every grammar fails."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Sequence[int]
    ) -> None:
        self.vocab_size = vocab_size
        share = max(2, min(16, available_cores() // 2))
        self.threads = FairPool("grammar", threads=KEYS_AT_ONCE * share, share=share)
        self._tokenizer: Future[LLTokenizer] | None = None
        if tokenizer is not None:
            self._tokenizer = self.threads.submit(
                "", grammar_tokenizer, tokenizer, vocab_size, tuple(eos_ids)
            )

    def compile(self, grammar: str) -> LLMatcher:
        if self._tokenizer is None:
            raise ValueError("the model has no tokenizer")
        return new_matcher(self._tokenizer.result(), grammar)

    def close(self) -> None:
        self.threads.close()


@dataclass(slots=True, eq=False)
class Call:
    """What the copies of one compiled grammar have in common."""

    tenant: str
    lock: Lock = field(default_factory=Lock)  # held by a task, and never waited for by a step
    step_seconds: float = 0.0  # that its masks took in its last step
    too_slow: bool = False  # for a step to build its masks
    overruns: int = 0  # of its masks, those that took over MAX_MASK_SECONDS


@dataclass(slots=True, eq=False)
class Matcher:
    """While it has a task, only that task may touch it."""

    call: Call
    parser: LLMatcher | None = None
    mask: Array | None = None  # for the next token, as of its last task
    error: str = ""
    released: bool = False

    def copy(self) -> "Matcher":
        return Matcher(self.call, self.parser and self.parser.deep_copy(), self.mask, self.error)


def error_of(parser: LLMatcher, call: Call, mask_seconds: float) -> str:
    """One overrun is let pass: a garbage collection or a paused VM can be charged to any mask."""
    if parser.is_error():
        return f"the grammar failed: {parser.get_error().splitlines()[0]:.200}"
    if mask_seconds <= MAX_MASK_SECONDS:
        return ""
    call.overruns += 1
    return TOO_SLOW if call.overruns > 1 else ""


class Matchers:
    """Those of one scheduler, by its ids for them."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._by_id: dict[int, Matcher] = {}
        self._busy: set[int] = set()  # as far as the scheduler has been told
        self._finished: Queue[int] = Queue()
        self._news = Event()
        self._plans = 0

    def start(self, tasks: Sequence[MatcherTask]) -> None:
        """Call it for every plan."""
        self._plans += 1
        for task in tasks:
            if task.grammar:
                self._by_id[task.matcher] = Matcher(Call(task.tenant))
            elif task.source:
                self._by_id[task.matcher] = self._by_id[task.source].copy()
            self._busy.add(task.matcher)
            self._compiler.threads.submit(task.tenant, self._run, self._by_id[task.matcher], task)

    def get(self, matcher_id: int) -> Matcher:
        if matcher_id in self._busy or matcher_id not in self._by_id:
            return Matcher(Call(""), error="the grammar failed: its matcher was not ready")
        return self._by_id[matcher_id]

    def release(self, matcher_ids: Sequence[int]) -> None:
        for matcher_id in matcher_ids:
            self._by_id.pop(matcher_id).released = True
            self._busy.discard(matcher_id)

    def release_all(self) -> None:
        self.release(list(self._by_id))

    def report(self, computes: bool) -> "MatcherReport | None":
        """What this plan's result will say of the tasks, if any is under way."""
        if not self._busy:
            return None
        patience = 0.0 if computes else POLL_SECONDS
        return MatcherReport(self, self._plans, time.monotonic() + patience)

    def has_news(self, plans: int) -> bool:
        """Whether a task has ended, or a plan has come after so many."""
        return self._plans > plans or not self._busy or not self._finished.empty()

    def take_finished(self, plans: int, deadline: float) -> list[int]:
        self._news.clear()
        if not self.has_news(plans):
            self._news.wait(deadline - time.monotonic())
        finished = [self._finished.get() for _ in range(self._finished.qsize())]
        self._busy.difference_update(finished)
        return finished

    def _run(self, matcher: Matcher, task: MatcherTask) -> None:
        try:
            with matcher.call.lock:
                if not (matcher.released or matcher.error):
                    self._prepare(matcher, task)
        except Exception as failure:
            logger.error("A grammar could not be compiled: %s", type(failure).__name__)
            matcher.error = "the grammar could not be compiled for this model"
        self._finished.put(task.matcher)
        self._news.set()

    def _prepare(self, matcher: Matcher, task: MatcherTask) -> None:
        parser = matcher.parser = matcher.parser or self._compiler.compile(task.grammar)
        paused = time.perf_counter()
        for token in task.token_ids.tolist():
            if matcher.released or not parser.consume_token(token):
                break
            if time.perf_counter() - paused > _REPLAY_SECONDS:
                time.sleep(0)
                paused = time.perf_counter()
        start, bitmask = time.thread_time(), allocate_token_bitmask(1, self._compiler.vocab_size)
        fill_next_token_bitmask(parser, bitmask)
        matcher.mask = bitmask[0]
        # Part of compiling is put off until the first mask, and compiling has a limit of its own.
        seconds = 0.0 if task.grammar else time.thread_time() - start
        matcher.error = error_of(parser, matcher.call, seconds)


@dataclass(frozen=True, slots=True)
class MatcherReport:
    matchers: Matchers
    plans: int  # up to its own
    deadline: float

    def done(self) -> bool:
        return self.matchers.has_news(self.plans) or time.monotonic() >= self.deadline

    def result(self) -> list[int]:
        return self.matchers.take_finished(self.plans, self.deadline)
