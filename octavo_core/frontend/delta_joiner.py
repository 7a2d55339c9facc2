"""Joins the deltas of a choice, for a caller that wants it whole."""

from collections.abc import Sequence
from dataclasses import replace

from octavo_core.api.call import Delta, TokenLogprob
from octavo_core.api.events import Event, join_events
from octavo_core.text.logprobs import LogprobsLog, LogprobsView
from octavo_core.text.tokenizer import Tokenizer


class DeltaJoiner:
    """It keeps their parts only, which take far less memory."""

    def __init__(self, first: Delta) -> None:
        self._prompt_logprobs = first.prompt_logprobs
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        # Logprobs that come as arrays stay so. Those that a client has decoded are objects.
        self._arrays = LogprobsLog()
        self._entries: list[TokenLogprob] = []
        self._tokenizer: Tokenizer | None = None
        self._events: list[Event] = []
        self.add(first)

    def add(self, delta: Delta) -> None:
        self._last = delta
        self._texts.append(delta.text)
        self._token_ids += delta.token_ids
        self._events += delta.events or ()
        if not delta.logprobs:
            return
        if isinstance(delta.logprobs, LogprobsView):
            self._arrays.add(delta.logprobs.arrays)
            self._tokenizer = delta.logprobs.tokenizer
        else:
            self._entries += delta.logprobs

    def joined(self) -> Delta:
        logprobs: Sequence[TokenLogprob] = self._entries
        if self._arrays:
            logprobs = LogprobsView(self._token_ids, self._arrays.arrays(), self._tokenizer)
        return replace(
            self._last,
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=logprobs,
            prompt_logprobs=self._prompt_logprobs,
            events=None if self._last.events is None else join_events(self._events),
        )
