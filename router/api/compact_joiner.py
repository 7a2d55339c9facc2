"""Joins the deltas of an unstreamed reply, with its logprobs kept as arrays."""

from dataclasses import replace

from octavo_core.api.call import Delta
from octavo_core.api.deltas import DeltaJoiner
from octavo_core.text.logprobs import LogprobsLog, LogprobsView
from octavo_core.text.tokenizer import Tokenizer


class CompactJoiner(DeltaJoiner):
    def __init__(self, first: Delta) -> None:
        self._arrays = LogprobsLog()
        self._tokenizer: Tokenizer | None = None
        super().__init__(first)

    def add(self, delta: Delta) -> None:
        if isinstance(delta.logprobs, LogprobsView):
            self._arrays.add(delta.logprobs.arrays)
            self._tokenizer = delta.logprobs.tokenizer
            delta = replace(delta, logprobs=())
        super().add(delta)

    def joined(self) -> Delta:
        whole = super().joined()
        if not self._arrays:
            return whole
        view = LogprobsView(whole.token_ids, self._arrays.arrays(), self._tokenizer)
        return replace(whole, logprobs=view)
