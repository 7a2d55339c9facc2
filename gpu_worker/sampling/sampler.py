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

_SETTINGS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed", np.int64),
        ("choice", np.int32),
    ]
)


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
        self._settings = np.zeros(request_table.count, _SETTINGS)
        self._truncates = np.zeros(request_table.count, np.bool_)
        self._penalties = Penalties(request_table)

    def admit(self, new_request: NewRequest) -> None:
        s = new_request.sampling
        top_k = s.top_k if s.top_k < self._vocab_size else 0
        seed = (s.seed + 2**63) % 2**64 - 2**63
        self._settings[new_request.row] = (s.temperature, top_k, s.top_p, s.min_p, seed, s.choice)
        limited = top_k > 0 or s.top_p < 1 or s.min_p > 0
        self._truncates[new_request.row] = s.temperature > 0 and limited
        self._penalties.admit(new_request)

    def release(self, row: int) -> None:
        self._penalties.release(row)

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
        settings = self._settings[host_rows]
        arrays = [
            host_rows.astype(np.int64),
            host_offsets,
            self._request_table.prompt_lens[host_rows],
        ]
        arrays += [settings[name] for name in _SETTINGS.names or ()]
        rows, offsets, prompt_lens, temperatures, top_ks, top_ps, min_ps, seeds, choices = (
            to_device(arrays, self._request_table.device)
        )
        positions = self._request_table.computed[rows] + offsets
        metadata = SamplingMetadata(
            temperatures=temperatures,
            top_ks=top_ks,
            top_ps=top_ps,
            min_ps=min_ps,
            seeds=seeds,
            choices=choices,
            positions=positions - prompt_lens,
            any_random=bool(settings["temperature"].any()),
            any_truncated=bool(self._truncates[host_rows].any()),
        )
        return _SamplePositions(rows, positions, metadata)
