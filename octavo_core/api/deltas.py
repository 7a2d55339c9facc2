"""What every API does with deltas: joins them, and ranks their log-probabilities."""

from collections.abc import Iterator
from dataclasses import replace

from octavo_core.api.call import Delta, TokenLogprob
from octavo_core.api.events import Event, join_events


class DeltaJoiner:
    """Makes one delta of a choice's many. It keeps their parts only, which take far less memory."""

    def __init__(self, first: Delta) -> None:
        self._prompt_logprobs = first.prompt_logprobs
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._events: list[Event] = []
        self.add(first)

    def add(self, delta: Delta) -> None:
        self._last = delta
        self._texts.append(delta.text)
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs
        self._events += delta.events or ()

    def joined(self) -> Delta:
        return replace(
            self._last,
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            events=None if self._last.events is None else join_events(self._events),
        )


def with_ranks(
    entry: TokenLogprob, top: int | None = None
) -> Iterator[tuple[TokenLogprob, int | None]]:
    """A position's own token and then its best alternatives, each with its rank if known."""
    ranks = {other.token_id: rank for rank, other in enumerate(entry.top, 1)}
    return ((each, ranks.get(each.token_id)) for each in (entry, *entry.top[:top]))
