"""One choice of a call, from its scheduler's updates to the deltas that its caller reads.

The token log here is the authority on what has been generated. It outlives any one attempt, and
it alone decides where the choice ends, so a choice that has ended is never resumed. There is no
I/O and no clock: the router and `LLM` both drive this class and tell it the time.

Tokens are detokenised in a batch when they are taken. Only a choice with stop strings needs each
token's text as it comes, since that text may end it.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from octavo_core.api.call import Delta, Receipt, Usage
from octavo_core.errors import GrammarFailed, RequestFailed
from octavo_core.frontend.input_processor import Prepared
from octavo_core.protocol.request import End, Logprobs, Request, Update
from octavo_core.text.detokenizer import Detokenizer
from octavo_core.text.logprobs import LogprobsView
from octavo_core.text.stops import StopMatcher

_GRAMMAR_FAILED = "the grammar failed: "  # how a worker reports an error of its matcher

logger = logging.getLogger(__name__)

Phase = Literal["queue", "prefill", "decode"]


class _RequestMetrics:
    """What goes on the receipt. Every moment belongs to one phase, so they add up to the whole."""

    def __init__(self, now: float) -> None:
        self.replica = self.route_reason = ""
        self.phase: Phase = "queue"
        self.cached_tokens: int | None = None
        self._since = now
        self._seconds = {"queue": 0.0, "prefill": 0.0, "decode": 0.0}
        self._attempt_ran = False
        self._preemptions = self._migrations = self._drafted = self._accepted = 0

    def attempt(self, replica: str, route_reason: str, now: float) -> None:
        self.replica, self.route_reason = replica, route_reason
        self._migrations += self._attempt_ran  # leaving a queue moves no work
        self._attempt_ran = False
        self._enter("queue", now)

    def record(self, update: Update, now: float) -> None:
        if update.cached_tokens is not None:
            self._enter("prefill", now)
            # After a preemption it finds its own blocks, which saved the caller nothing.
            if self.cached_tokens is None:
                self.cached_tokens = update.cached_tokens
        if update.token_ids and self.phase != "decode":
            self._enter("decode", now)
        if update.drafted:
            self._drafted += update.drafted
            self._accepted += max(0, len(update.token_ids) - 1)
        if update.preempted:
            self._preemptions += 1
            self._enter("queue", now)

    def receipt(self, seed: int, now: float) -> Receipt:
        self._enter(self.phase, now)
        return Receipt(
            seed=seed,
            replica=self.replica,
            route_reason=self.route_reason,
            queue_seconds=self._seconds["queue"],
            prefill_seconds=self._seconds["prefill"],
            decode_seconds=self._seconds["decode"],
            preemptions=self._preemptions,
            migrations=self._migrations,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def _enter(self, phase: Phase, now: float) -> None:
        self._seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
        self._attempt_ran |= phase != "queue"


class OutputProcessor:
    """Call `attempt` for each submission, `feed` with each update and `take` at any pace."""

    def __init__(self, prepared: Prepared, index: int, now: float) -> None:
        self.index = index
        self.output: list[int] = []
        self.finished = False  # it wants no more tokens, because it has ended or failed
        self.error: RequestFailed | None = None

        self._request = prepared.requests[index]
        self._request_id = self._request.id
        self._max_tokens = self._request.sampling.max_tokens
        self._stop_ids = self._request.sampling.stop_ids
        self._tokenizer = tokenizer = prepared.tokenizer
        self._keep_stop = prepared.keep_stop
        self._eos_ids = prepared.eos_ids
        self._detokenizer = Detokenizer(tokenizer, prepared.skipped_ids) if tokenizer else None
        self._stops = StopMatcher(prepared.stops, prepared.keep_stop) if prepared.stops else None
        self._parser = prepared.new_parser() if prepared.new_parser else None
        self._metrics = _RequestMetrics(now)
        self._detokenized = 0  # tokens of the output

        # What the reader has not yet taken.
        self._taken = 0
        self._pieces: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._prompt_logprobs: LogprobsView | tuple[()] = ()
        self._ending: tuple[Literal["stop", "length"], Usage, Receipt] | None = None

    @property
    def ready(self) -> bool:
        """Whether `take` has a delta to give or an error to raise."""
        return len(self.output) > self._taken or self.error is not None

    def attempt(self, request_id: int, replica: str, route_reason: str, now: float) -> Request:
        """The request that goes on from here. Updates for earlier attempts no longer count."""
        self._request_id = request_id
        self._metrics.attempt(replica, route_reason, now)
        sampling = self._request.sampling
        if self.output:  # the prompt's logprobs came with the first token
            sampling = replace(sampling, prompt_logprobs=None)
        return replace(self._request, id=request_id, sampling=sampling, output=tuple(self.output))

    def append(self, offset: int, token_ids: Sequence[int]) -> bool:
        """The short way for most of an attempt's updates, which bring only the next tokens.

        False, with nothing done, if these might start or end something. They then go to `feed`.
        """
        plain = (
            self._metrics.phase == "decode"
            and offset == len(self.output)
            and 0 < len(token_ids) < self._max_tokens - offset
            and self._stop_ids.isdisjoint(token_ids)
            and not (self._stops or self.finished)
        )
        if plain:
            self.output += token_ids
        return plain

    def feed(self, update: Update, now: float) -> None:
        """Take in an update. A fault in doing so fails this choice and goes no further."""
        if self.finished or update.request_id != self._request_id:
            return
        try:
            self._metrics.record(update, now)
            if update.end is End.FAILED:
                self._fail(update.error or "the request failed on its replica")
            elif update.token_ids:
                self._extend(update, now)
            if not self.finished and update.end in (End.STOP, End.LENGTH):
                self._fail("the scheduler ended the request before its last token arrived")
        except Exception as error:
            self._fail_to_read(error)

    def take(self) -> Delta | None:
        """All that is new as one delta, so a reader that lags gets fewer and larger ones."""
        try:
            self._detokenize()
        except Exception as error:
            self._fail_to_read(error)
        if len(self.output) == self._taken:
            if self.error:
                raise self.error
            return None
        finish_reason, usage, receipt = self._ending or (None, None, None)
        token_ids = self.output[self._taken :]
        logprobs: LogprobsView | tuple[()] = ()
        if self._logprobs:
            arrays = Logprobs.join(self._logprobs).head(len(token_ids))
            logprobs = LogprobsView(token_ids, arrays, self._tokenizer)
        text = "".join(self._pieces)
        delta = Delta(
            index=self.index,
            text=text,
            token_ids=token_ids,
            logprobs=logprobs,
            prompt_logprobs=self._prompt_logprobs,
            finish_reason=finish_reason,
            stop_reason=self._stop_reason() if finish_reason == "stop" else None,
            usage=usage,
            receipt=receipt,
            events=self._parser.feed(text, last=self.finished) if self._parser else None,
        )
        self._taken = len(self.output)
        self._pieces, self._logprobs, self._prompt_logprobs = [], [], ()
        return delta

    def _extend(self, update: Update, now: float) -> None:
        known = len(self.output) - update.offset  # how many of its tokens the log already has
        if known < 0:
            return  # It follows a gap. The log never has one.
        if update.prompt_logprobs and not self.output:
            prompt = self._request.prompt[1:]
            self._prompt_logprobs = LogprobsView(prompt, update.prompt_logprobs, self._tokenizer)
        if update.logprobs:  # any past the choice's end are cut off in `take`
            new, given = slice(known, None), update.logprobs
            self._logprobs.append(Logprobs(given.chosen[new], given.top_ids[new], given.top[new]))
        for token_id in update.token_ids[known:]:
            self.output.append(token_id)
            is_stop = token_id in self._stop_ids
            is_last = is_stop or len(self.output) >= self._max_tokens
            if is_last or self._stops:
                self._detokenize(is_last, without_last=is_stop and not self._keep_stop)
            if is_stop or (self._stops and self._stops.found):
                self._finish("stop", now)
            elif is_last:
                self._finish("length", now)
            if self.finished:
                break

    def _detokenize(self, is_last: bool = False, without_last: bool = False) -> None:
        """Add the text of the tokens that have none yet."""
        count = len(self.output)
        if self._detokenizer and count > self._detokenized:
            text = self._detokenizer.feed(self.output[self._detokenized : count - without_last])
            text += self._detokenizer.flush() if is_last else ""
            if self._stops:
                text = self._stops.feed(text, may_stop=count > self._request.sampling.min_tokens)
                text += self._stops.flush() if is_last else ""
            self._pieces.append(text)
        self._detokenized = count

    def _finish(self, reason: Literal["stop", "length"], now: float) -> None:
        prompt_tokens = len(self._request.prompt)
        cached_tokens = min(self._metrics.cached_tokens or 0, prompt_tokens)
        usage = Usage(prompt_tokens, len(self.output), cached_tokens)
        self._ending = (reason, usage, self._metrics.receipt(self._request.sampling.seed, now))
        self.finished = True

    def _stop_reason(self) -> str | int | None:
        if self._stops and self._stops.found:
            return self._stops.found
        return None if self.output[-1] in self._eos_ids else self.output[-1]

    def _fail(self, reason: str) -> None:
        self._detokenize()
        cause = reason.removeprefix(_GRAMMAR_FAILED)
        if cause == reason:
            self.error = RequestFailed(reason)
        else:
            self.error = GrammarFailed("grammar", f"failed in mid-reply; simplify it ({cause})")
        self.finished = True

    def _fail_to_read(self, error: Exception) -> None:
        logger.error(
            "request %r failed while its output was read", self._request.label, exc_info=error
        )
        del self.output[self._detokenized :]  # a delta's tokens and text agree
        self._fail(f"its output could not be read ({type(error).__name__})")
