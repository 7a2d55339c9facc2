"""Log-probabilities in the three layouts that clients read.

As Python objects a logprob takes ten times the memory of its JSON. So the long lists are iterators,
which `to_json` writes as arrays, and only one position's objects exist at a time.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from octavo_core.api.call import TokenLogprob
from octavo_core.api.deltas import with_ranks
from octavo_core.text.logprobs import chosen_logprobs
from octavo_core.text.tokenizer import Tokenizer
from router.api.schema import as_array
from router.openai.schemas import (
    ChatAlternative,
    ChatLogprob,
    ChatLogprobs,
    CompletionLogprobs,
    PromptLogprobs,
    RankedLogprob,
)

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot write


@dataclass(frozen=True, slots=True)
class TokenFormatter:
    tokenizer: Tokenizer | None
    as_ids: bool

    def text(self, token_id: int) -> str:
        if self.as_ids or self.tokenizer is None:
            return f"token_id:{token_id}"
        return self.tokenizer.token_text(token_id)

    def bytes_of(self, token_id: int) -> bytes:
        return self.tokenizer.token_bytes(token_id) if self.tokenizer else b""

    def width(self, token_id: int) -> int:
        """How many characters begin in a token, which may hold only part of one."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token_id))


def chat_logprobs(
    entries: Sequence[TokenLogprob], top: int, formatter: TokenFormatter
) -> ChatLogprobs:
    def alternative(entry: TokenLogprob) -> ChatAlternative:
        return {
            "token": formatter.text(entry.token_id),
            "logprob": _finite(entry.logprob),
            "bytes": list(formatter.bytes_of(entry.token_id)),
        }

    def position(entry: TokenLogprob) -> ChatLogprob:
        return {**alternative(entry), "top_logprobs": list(map(alternative, entry.top[:top]))}

    return {"content": as_array(map(position, entries))}


class LogprobColumns:
    """The layout of /v1/completions: parallel lists, with each token's offset in the text."""

    def __init__(self, top: int, formatter: TokenFormatter) -> None:
        self._top = top
        self._formatter = formatter
        self._offset = 0
        self._columns = _empty_columns()
        self._alternatives: list[Iterable[dict[str, float] | None]] = []

    def add_prompt(self, ids: Sequence[int], entries: Sequence[TokenLogprob], text: str) -> None:
        # Offsets count back from the text's end: its start lacks a BOS that the tokenizer added.
        self._offset = len(text) - sum(map(self._formatter.width, ids))
        self._add_row(ids[0], None)  # nothing predicts the first token
        self._alternatives.append([None])
        self.add(entries)

    def add(self, entries: Sequence[TokenLogprob]) -> None:
        for token_id, logprob in chosen_logprobs(entries):
            self._add_row(token_id, _finite(logprob))
        self._alternatives.append(map(self._by_text, entries))

    def take(self) -> CompletionLogprobs:
        columns, self._columns = self._columns, _empty_columns()
        alternatives, self._alternatives = self._alternatives, []
        columns["top_logprobs"] = as_array(chain(*alternatives))
        return columns

    def _by_text(self, entry: TokenLogprob) -> dict[str, float]:
        found = {self._formatter.text(entry.token_id): _finite(entry.logprob)}
        for other in entry.top[: self._top]:
            if other.token_id != entry.token_id:
                # Of two tokens with one text, the better one stays.
                text = self._formatter.text(other.token_id)
                found[text] = max(found.get(text, MIN_LOGPROB), _finite(other.logprob))
        return found

    def _add_row(self, token_id: int, logprob: float | None) -> None:
        self._columns["tokens"].append(self._formatter.text(token_id))
        self._columns["token_logprobs"].append(logprob)
        self._columns["text_offset"].append(max(0, self._offset))
        self._offset += self._formatter.width(token_id)


def ranked_logprobs(entries: Sequence[TokenLogprob], top: int) -> PromptLogprobs:
    """vLLM's `prompt_logprobs`: for each position, a mapping by token id, its own token first."""

    def position(entry: TokenLogprob) -> dict[int, RankedLogprob] | None:
        return {
            each.token_id: {
                "logprob": _finite(each.logprob),
                "rank": rank,
                "decoded_token": each.text,
            }
            for each, rank in with_ranks(entry, top)
        }

    return as_array(chain([None], map(position, entries)))


def _finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB


def _empty_columns() -> CompletionLogprobs:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
