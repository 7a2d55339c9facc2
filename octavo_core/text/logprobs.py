"""Log-probabilities as a caller sees them, with each token's text, and as they wait for one."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from octavo_core.api.call import TokenLogprob
from octavo_core.protocol.request import Ints, Logprobs
from octavo_core.text.tokenizer import Tokenizer


class LogprobsView(Sequence[TokenLogprob]):
    """A view of the arrays that makes each entry when it is read.

    A long prompt has up to a million entries, too many to make on a router's event loop, and
    arrays are also far smaller to keep for a reader that has stalled.
    """

    def __init__(
        self, token_ids: Sequence[int] | Ints, arrays: Logprobs, tokenizer: Tokenizer | None
    ) -> None:
        if len(token_ids) != len(arrays.chosen):
            raise ValueError(f"{len(arrays.chosen)} logprobs for {len(token_ids)} tokens")
        self.token_ids = token_ids
        self.arrays = arrays
        self.tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[TokenLogprob]:
        return map(self._entry, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> TokenLogprob: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenLogprob]: ...
    def __getitem__(self, index: int | slice) -> TokenLogprob | list[TokenLogprob]:
        if isinstance(index, slice):
            return list(map(self._entry, range(*index.indices(len(self)))))
        return self._entry(index)

    def _entry(self, index: int) -> TokenLogprob:
        token_id, arrays = int(self.token_ids[index]), self.arrays
        best = zip(arrays.top_ids[index].tolist(), arrays.top[index].tolist(), strict=True)
        top = tuple(TokenLogprob(each, self._text(each), logprob) for each, logprob in best)
        return TokenLogprob(token_id, self._text(token_id), float(arrays.chosen[index]), top)

    def _text(self, token_id: int) -> str:
        return self.tokenizer.token_text(token_id) if self.tokenizer else ""


def count_logprobs(entries: Sequence[TokenLogprob]) -> int:
    """With their alternatives."""
    if isinstance(entries, LogprobsView):
        return len(entries) + entries.arrays.top.size
    return sum(1 + len(entry.top) for entry in entries)


def chosen_logprobs(entries: Sequence[TokenLogprob]) -> Iterable[tuple[int, float]]:
    """Each position's own token and its logprob, with no work on the alternatives."""
    if isinstance(entries, LogprobsView):
        return zip(map(int, entries.token_ids), entries.arrays.chosen.tolist(), strict=True)
    return [(entry.token_id, entry.logprob) for entry in entries]


class LogprobsLog:
    """Gathers arrays in 8 bytes a logprob. A list of them would take 500 more for each token."""

    def __init__(self) -> None:
        self._chosen, self._top_ids, self._top = array("f"), array("i"), array("f")

    def __len__(self) -> int:
        """With their alternatives."""
        return len(self._chosen) + len(self._top)

    def add(self, part: Logprobs) -> None:
        self._chosen.frombytes(np.asarray(part.chosen, np.float32).tobytes())
        self._top_ids.frombytes(np.asarray(part.top_ids, np.int32).tobytes())
        self._top.frombytes(np.asarray(part.top, np.float32).tobytes())

    def arrays(self) -> Logprobs:
        """They share its memory, so nothing may be added while they are in use."""
        return Logprobs.from_flat(*map(np.asarray, (self._chosen, self._top_ids, self._top)))
