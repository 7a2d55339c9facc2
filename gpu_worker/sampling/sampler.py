"""Puts each request's sampling settings into its row of the request table.

From there the `choose` kernel reads them at every step. A *sample* is one place in a row that needs
a token. An entry has none amid its prompt, one when it decodes, and one more for each draft. What
is chosen for a place depends only on the logits, the request's settings and the tokens before that
place, never on the rest of the batch.

Penalties are counted afresh from the row's tokens at every step. With no running tally there is
nothing to rebuild after a preemption and nothing to undo after a rejected draft.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array
from octavo_core.api.limits import MAX_LOGPROBS
from octavo_core.protocol.plan import NewRequest
from octavo_core.protocol.request import BadWord, Sampling

_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


def count_alternatives(sampling: Sampling, vocab_size: int) -> int | None:
    """How many logprobs a request gets at each position, besides the chosen token's."""
    return None if sampling.logprobs is None else min(sampling.logprobs, vocab_size, MAX_LOGPROBS)


class Sampler:
    def __init__(self, request_table: RequestTable, vocab_size: int) -> None:
        self._table = request_table
        self._vocab_size = vocab_size
        self._lists = settings = request_table.settings.logits
        # The settings of a fixed size, as one record of words for each request.
        tensors = request_table.settings.draws._asdict() | {
            name: tensor
            for name, tensor in settings._asdict().items()
            if tensor.ndim == 1 or tensor is settings.penalties
        }
        self._record = np.dtype([(n, _TYPES[t.dtype], t.shape[1:]) for n, t in tensors.items()])
        self._places = np.hstack([_word_places(tensor) for tensor in tensors.values()])

    def admit(self, new_requests: Sequence[NewRequest]) -> None:
        names = self._record.names or ()
        settings = [self._put_lists(each) | self._fixed(each) for each in new_requests]
        records = np.array([tuple(each[name] for name in names) for each in settings], self._record)
        places = self._places[[each.row for each in new_requests]]
        self._table.put(self._table.memory, places.ravel(), records.view(np.int32))

    def _fixed(self, new_request: NewRequest) -> dict[str, object]:
        s, prompt_len = new_request.sampling, new_request.prompt_len
        penalties = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        alternatives = count_alternatives(s, self._vocab_size)
        return {
            "temperatures": s.temperature,
            "top_ks": s.top_k if s.top_k < self._vocab_size else 0,
            "top_ps": s.top_p,
            "min_ps": s.min_p,
            "seeds": (s.seed + 2**63) % 2**64 - 2**63,
            "choices": s.choice,
            "prompt_lens": prompt_len,
            "logprob_counts": 0 if alternatives is None else 1 + alternatives,
            "min_lens": prompt_len + min(s.min_tokens, self._table.max_len),
            "penalised": penalties != (1, 0, 0),
            "penalties": penalties,
        }

    def _put_lists(self, new_request: NewRequest) -> dict[str, object]:
        """Returns the settings that say how long they are."""
        row, s, lists = new_request.row, new_request.sampling, self._lists
        # A model's config may name an end token that its vocabulary lacks.
        stop_ids = [t for t in s.stop_ids if t < self._vocab_size] if s.min_tokens else []
        if s.logit_bias:
            self._table.put_row(lists.biases, row, np.fromiter(s.logit_bias.values(), np.float32))
        return {
            "bias_counts": self._put_ids(lists.bias_ids, row, s.logit_bias),
            "stop_counts": self._put_ids(lists.stop_ids, row, stop_ids),
            "logprob_id_counts": self._put_ids(lists.logprob_ids, row, s.logprob_token_ids),
            "bad_counts": self._put_bad_words(row, s.bad_words),
            "restricted": self._put_allowed(row, s.allowed_token_ids),
        }

    def _put_bad_words(self, row: int, words: Sequence[BadWord]) -> int:
        if not words:
            return 0
        ids = [token for word in words for token in word.token_ids]
        lengths = [len(word.token_ids) for word in words]
        at_last_tokens = np.zeros(len(ids), np.int32)
        at_last_tokens[np.cumsum(lengths) - 1] = lengths
        self._table.put_row(self._lists.bad_lens, row, at_last_tokens)
        return self._put_ids(self._lists.bad_ids, row, ids)

    def _put_allowed(self, row: int, ids: Collection[int]) -> bool:
        if ids:
            bits = np.zeros(self._lists.allowed.shape[1] * 32, np.bool_)
            bits[self._checked(ids)] = True
            words = np.packbits(bits, bitorder="little").view(np.int32)
            self._table.put_row(self._lists.allowed, row, words)
        return bool(ids)

    def _put_ids(self, tensor: Tensor, row: int, ids: Collection[int]) -> int:
        if ids:
            self._table.put_row(tensor, row, self._checked(ids))
        return len(ids)

    def _checked(self, ids: Collection[int]) -> Array:
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:  # kernels use them unchecked
            raise ValueError(f"A setting holds a token id that is not below {self._vocab_size}")
        return np.fromiter(ids, np.int32, len(ids))


def _word_places(tensor: Tensor) -> Array:
    """[rows, words of a row]: where they lie in the table's memory."""
    first = tensor.storage_offset() * tensor.itemsize // 4
    return np.arange(first, first + tensor.nbytes // 4).reshape(len(tensor), -1)
