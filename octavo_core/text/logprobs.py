"""Log-probabilities as a caller sees them: with each token's text."""

from collections.abc import Sequence
from typing import overload

from octavo_core.api.call import TokenLogprob
from octavo_core.protocol.request import Ints, Logprobs
from octavo_core.text.tokenizer import Tokenizer


class LogprobsView(Sequence[TokenLogprob]):
    """A view of the arrays that makes each entry when it is read.

    A long prompt has up to a million entries, too many to make on a router's event loop, and
    arrays are also far smaller to keep for a reader that has stalled.
    """

    def __init__(
        self, token_ids: Sequence[int] | Ints, logprobs: Logprobs, tokenizer: Tokenizer | None
    ) -> None:
        if len(token_ids) != len(logprobs.chosen):
            raise ValueError(f"{len(logprobs.chosen)} logprobs for {len(token_ids)} tokens")
        self._token_ids = token_ids
        self._logprobs = logprobs
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self._token_ids)

    @overload
    def __getitem__(self, index: int) -> TokenLogprob: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenLogprob]: ...
    def __getitem__(self, index: int | slice) -> TokenLogprob | list[TokenLogprob]:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        token_id, arrays = int(self._token_ids[index]), self._logprobs
        best = zip(arrays.top_ids[index].tolist(), arrays.top[index].tolist(), strict=True)
        top = tuple(TokenLogprob(each, self._text(each), logprob) for each, logprob in best)
        return TokenLogprob(token_id, self._text(token_id), float(arrays.chosen[index]), top)

    def _text(self, token_id: int) -> str:
        return self._tokenizer.token_text(token_id) if self._tokenizer else ""
