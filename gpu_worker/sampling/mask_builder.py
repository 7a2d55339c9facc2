"""Builds a step's grammar masks, within a budget for each API key.

The budget is in processor time, so a busy machine does not use it up. Past it, the key's calls
that are not done are *deferred*: their masks are built beside the steps from then on. That changes
when their tokens come, and never which.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask

from gpu_worker.platform.copies import Array
from gpu_worker.sampling.matchers import Call, Matcher, error_of

# What a key may spend on a step: so much, so much more for each mask, and what it has saved.
STEP_SECONDS = 0.005
MASK_SECONDS = 0.0005  # a mask for a JSON schema mostly takes a tenth of this
MAX_SAVED_SECONDS = 0.04  # for the first masks in a part of a grammar, which take longer
_CALLS_A_THREAD = 16  # fewer are built sooner than they are handed over


@dataclass(slots=True, eq=False)
class MaskJob:
    """One row's masks for one step. Where it gets none, nothing is allowed."""

    matcher: Matcher
    first: int  # its first line of the bitmask; one follows for each draft
    unseen: list[int]  # the tokens that the matcher must take first
    drafts: list[int]
    deferred: bool = False
    draft_error: str = ""  # why nothing is allowed after one of the drafts


class MaskBuilder:
    def __init__(self, threads: int) -> None:
        self._most_threads = min(threads, 8)  # more would only wait for the GIL
        self._threads = ThreadPoolExecutor(self._most_threads, "masks")
        self._budgets: defaultdict[str, float] = defaultdict(lambda: MAX_SAVED_SECONDS)

    def build(self, jobs: Sequence[MaskJob], bitmask: Array) -> None:
        """A job that gets no masks is left `deferred`, or with an error in its matcher."""
        by_call: defaultdict[Call, list[MaskJob]] = defaultdict(list)
        for job in jobs:
            by_call[job.matcher.call].append(job)
        for tenant in {call.tenant for call in by_call}:
            self._budgets[tenant] = min(max(self._budgets[tenant], 0), MAX_SAVED_SECONDS)
            self._budgets[tenant] += STEP_SECONDS
        for job in jobs:
            self._budgets[job.matcher.call.tenant] += MASK_SECONDS * (1 + len(job.drafts))
        # The quickest first, so that those which use up a budget are the ones to be deferred.
        calls = [by_call[call] for call in sorted(by_call, key=lambda call: call.step_seconds)]
        if (threads := min(self._most_threads, len(calls) // _CALLS_A_THREAD)) < 2:
            self._build_calls(bitmask, calls)
        else:
            shares = [calls[first::threads] for first in range(threads)]
            list(self._threads.map(partial(self._build_calls, bitmask), shares))

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _build_calls(self, bitmask: Array, calls: Sequence[Sequence[MaskJob]]) -> None:
        for jobs in calls:
            call = jobs[0].matcher.call
            call.step_seconds = 0.0
            for job in jobs:
                if not job.matcher.error:
                    self._build_row(bitmask, job, call)
                if job.deferred or job.matcher.error:
                    bitmask[job.first : job.first + 1 + len(job.drafts)] = 0

    def _build_row(self, bitmask: Array, job: MaskJob, call: Call) -> None:
        matcher = job.matcher
        assert matcher.parser and matcher.mask is not None
        if not job.unseen:
            bitmask[job.first] = matcher.mask
        elif self._may_build(call):
            matcher.error = self._fill(bitmask[job.first], matcher.parser, job.unseen, call)
        else:
            job.deferred = True
            return
        parser = matcher.parser
        for line, draft in enumerate(job.drafts, job.first):
            if matcher.error or not _allows(bitmask[line], draft):
                return
            if not self._may_build(call):
                job.deferred = True
                return
            # Drafts go into a copy, for not every grammar can take a token back.
            parser = parser.deep_copy() if line == job.first else parser
            job.draft_error = self._fill(bitmask[line + 1], parser, [draft], call)
            if job.draft_error:
                bitmask[line + 1] = 0
                return

    def _may_build(self, call: Call) -> bool:
        call.too_slow |= self._budgets[call.tenant] <= 0
        return not call.too_slow

    def _fill(self, mask: Array, parser: LLMatcher, tokens: list[int], call: Call) -> str:
        """Build the mask that follows these tokens. Returns any error."""
        start = time.thread_time()
        for token in tokens:
            parser.consume_token(token)
        fill_next_token_bitmask(parser, mask[None])
        seconds = time.thread_time() - start
        call.step_seconds += seconds
        self._budgets[call.tenant] -= seconds
        call.too_slow |= self._budgets[call.tenant] <= 0
        return error_of(parser, call, seconds)


def _allows(mask: Array, token: int) -> bool:
    return bool(mask[token // 32] >> (token % 32) & 1)
