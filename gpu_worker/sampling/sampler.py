"""Chooses tokens from logits, with each request's own settings, for a whole batch at once.

A *sample* is one place in a row that needs a token. An entry has none amid its prompt, one when
it decodes, and one more for each draft. What is chosen for a place depends only on the logits,
the request's settings and the tokens before that place, never on the rest of the batch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.kernels.ops import Ops, SamplingMetadata
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.sampling.penalties import Penalties
from octavo_core.protocol.plan import NewRequest

NO_TOKEN = -1

_SETTINGS = {  # named as in `SamplingMetadata`
    "temperatures": np.float32,
    "top_ks": np.int32,
    "top_ps": np.float32,
    "min_ps": np.float32,
    "seeds": np.int64,
    "choices": np.int32,
}


@dataclass(frozen=True, slots=True, eq=False)
class _SamplePositions:
    rows: Tensor  # [samples] int64
    positions: Tensor  # [samples] int32
    metadata: SamplingMetadata


class Sampler:
    def __init__(self, request_table: RequestTable, ops: Ops, vocab_size: int) -> None:
        self._request_table = request_table
        self._ops = ops
        self._vocab_size = vocab_size
        self._settings = {
            name: np.zeros(request_table.count, kind) for name, kind in _SETTINGS.items()
        }
        self._truncates = np.zeros(request_table.count, np.bool_)
        self._penalties = Penalties(request_table)

    def admit(self, new_request: NewRequest) -> None:
        s = new_request.sampling
        top_k = s.top_k if s.top_k < self._vocab_size else 0
        seed = (s.seed + 2**63) % 2**64 - 2**63
        values = (s.temperature, top_k, s.top_p, s.min_p, seed, s.choice)
        for column, value in zip(self._settings.values(), values, strict=True):
            column[new_request.row] = value
        limited = top_k > 0 or s.top_p < 1 or s.min_p > 0
        self._truncates[new_request.row] = s.temperature > 0 and limited
        self._penalties.admit(new_request)

    def release(self, row: int) -> None:
        self._penalties.release(row)

    @property
    def settings(self) -> dict[str, Array]:
        """The arrays, by row, from which a native replay does what `choose` does."""
        return {**self._settings, "penalties": self._penalties.strengths}

    def has_biases(self, rows: Array) -> bool:
        """Whether `logit_bias` or `min_tokens` applies to any of them. Only `choose` adds those."""
        return bool(self._penalties.biased(rows).any())

    def choose(self, logits: Tensor, rows: Array, offsets: Array) -> Tensor:
        """Fill the places at these offsets from each row's next input, and return their tokens.

        `logits` is [samples, vocabulary] float32, and is overwritten. A sample with a NaN, or
        with no token left to choose, yields NO_TOKEN.
        """
        logits = logits.contiguous()
        places = self._locate(rows, offsets)
        self._penalties.apply(logits, rows, offsets, places.positions)
        token_ids = self._ops.sample(logits, places.metadata)
        self._request_table.tokens[places.rows, places.positions] = token_ids
        sound = logits.gather(1, token_ids.long()[:, None]).isfinite()[:, 0]
        return torch.where(sound, token_ids, NO_TOKEN)

    def _locate(self, host_rows: Array, host_offsets: Array) -> _SamplePositions:
        settings = {name: column[host_rows] for name, column in self._settings.items()}
        table = self._request_table
        arrays = [host_rows.astype(np.int64), host_offsets, table.prompt_lens[host_rows]]
        rows, offsets, prompt_lens, *columns = to_device(
            [*arrays, *settings.values()], table.device
        )
        positions = table.computed[rows] + offsets
        metadata = SamplingMetadata(
            **dict(zip(settings, columns, strict=True)),
            positions=positions - prompt_lens,
            any_random=bool(settings["temperatures"].any()),
            any_truncated=bool(self._truncates[host_rows].any()),
        )
        return _SamplePositions(rows, positions, metadata)
