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
from octavo_core.frontend.phases import PhaseLog, WaitClock
from octavo_core.protocol.request import End, Floats, Logprobs, Request, Update
from octavo_core.text.detokenizer import Detokenizer
from octavo_core.text.logprobs import LogprobsLog, LogprobsView, count_logprobs
from octavo_core.text.stops import StopMatcher

_GRAMMAR_FAILED = "the grammar failed: "  # how a worker reports an error of its matcher

logger = logging.getLogger(__name__)


class OutputProcessor:
    """Call `attempt` for each submission, `feed` with each update and `take` at any pace."""

    def __init__(self, prepared: Prepared, index: int, now: float) -> None:
        self.index = index
        self.output: list[int] = []
        self.pooled: Floats | None = None  # a pooling model's answer, in place of any delta
        self.finished = False  # it wants no more tokens, because it has ended or failed
        self.error: RequestFailed | None = None
        # Before the first attempt, a driver may put in a log that starts from the call's arrival.
        self.log = PhaseLog(now, now)

        self.request = prepared.requests[index]
        self._request_id = self.request.id
        self._max_tokens = self.request.sampling.max_tokens
        self._stop_ids = self.request.sampling.stop_ids
        self._tokenizer = tokenizer = prepared.tokenizer
        self._keep_stop = prepared.keep_stop
        self._eos_ids = prepared.eos_ids
        self._detokenizer = Detokenizer(tokenizer, prepared.skipped_ids) if tokenizer else None
        self._stops = StopMatcher(prepared.stops, prepared.keep_stop) if prepared.stops else None
        self._parser = prepared.new_parser() if prepared.new_parser else None
        self._identity = prepared.identity
        self._adapter = prepared.adapter.name if prepared.adapter else ""
        self._detokenized = 0  # tokens of the output

        # What the reader has not yet taken.
        self._taken = 0
        self._pieces: list[str] = []
        self._logprobs: LogprobsLog | None = None
        self._prompt_logprobs: LogprobsView | tuple[()] = ()
        self._ending: tuple[Literal["stop", "length"], Usage, Receipt] | None = None

    @property
    def ready(self) -> bool:
        """Whether `take` has a delta to give or an error to raise."""
        return len(self.output) > self._taken or self.error is not None

    @property
    def unread(self) -> int:
        """Tokens that wait for the reader."""
        return len(self.output) - self._taken

    @property
    def unread_logprobs(self) -> int:
        """With their alternatives, and those of the prompt."""
        return len(self._logprobs or ()) + count_logprobs(self._prompt_logprobs)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.pooled is not None:
            return "stop"
        return self._ending[0] if self._ending else None

    def attempt(
        self,
        request_id: int,
        replica: str,
        route_reason: str,
        now: float,
        clock: WaitClock | None = None,
    ) -> Request:
        """The request that goes on from here. Updates for earlier attempts no longer count."""
        self._request_id = request_id
        self.log.attempt(replica, route_reason, self.request.tenant, clock, now)
        sampling = self.request.sampling
        if self.output:  # the prompt's logprobs came with the first token
            sampling = replace(sampling, prompt_logprobs=None)
        return replace(self.request, id=request_id, sampling=sampling, output=tuple(self.output))

    def append(self, offset: int, token_ids: Sequence[int]) -> bool:
        """The short way for most of an attempt's updates, which bring only the next tokens.

        False, with nothing done, if these might start or end something. They then go to `feed`.
        """
        plain = (
            self.log.phase == "decode"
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
            self.log.record(update, now)
            if update.end is End.FAILED:
                self._fail(update.error or "the request failed on its replica")
            elif update.pooled is not None:
                self.pooled, self.finished = update.pooled, True
            elif update.token_ids:
                self._extend(update, now)
            if not self.finished and update.end in (End.STOP, End.LENGTH):
                self._fail("the scheduler ended the request before its last token arrived")
        except Exception as error:
            self._fail_to_read(error)
        if self.finished:
            self.log.stop(now)
        elif update.end:
            self.log.take_back(update.end, now)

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
            arrays = self._logprobs.arrays().head(len(token_ids))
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
        self.discard()
        return delta

    def discard(self) -> None:
        """Let go of the text and the logprobs that wait for the reader."""
        self._pieces, self._logprobs, self._prompt_logprobs = [], None, ()

    def _extend(self, update: Update, now: float) -> None:
        known = len(self.output) - update.offset  # how many of its tokens the log already has
        if known < 0:
            return  # It follows a gap. The log never has one.
        if update.prompt_logprobs and not self.output:
            prompt = self.request.prompt[1:]
            self._prompt_logprobs = LogprobsView(prompt, update.prompt_logprobs, self._tokenizer)
        if update.logprobs:  # any past the choice's end are cut off in `take`
            new, given = slice(known, None), update.logprobs
            self._logprobs = self._logprobs or LogprobsLog()
            self._logprobs.add(Logprobs(given.chosen[new], given.top_ids[new], given.top[new]))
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
                text = self._stops.feed(text, may_stop=count > self.request.sampling.min_tokens)
                text += self._stops.flush() if is_last else ""
            self._pieces.append(text)
        self._detokenized = count

    def _finish(self, reason: Literal["stop", "length"], now: float) -> None:
        prompt_tokens = len(self.request.prompt)
        usage = Usage(prompt_tokens, len(self.output), self.log.hit(prompt_tokens).cached)
        receipt = self.log.receipt(self.request, self._identity, now, self._adapter)
        self._ending = (reason, usage, receipt)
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
            "request %r failed while its output was read", self.request.label, exc_info=error
        )
        del self.output[self._detokenized :]  # a delta's tokens and text agree
        self._fail(f"its output could not be read ({type(error).__name__})")
