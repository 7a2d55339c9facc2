"""Changes to the logits before a draw: `logit_bias`, `min_tokens`, then the three penalties.

Penalties are counted afresh from the row's tokens at every step. With no running tally there is
nothing to rebuild after a preemption and nothing to undo after a rejected draft.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array, to_device
from octavo_core.protocol.plan import NewRequest

# Bounds the scratch tensors, which are [samples, vocabulary] and [samples, context].
CHUNK_ELEMENTS = 2**24
_FOREVER = 2**31 - 1


@dataclass(frozen=True, slots=True, eq=False)
class _Biases:
    """values[i] is added to the logit of token_ids[i] at every position before ends[i]."""

    token_ids: Array
    values: Array
    ends: Array


class Penalties:
    def __init__(self, request_table: RequestTable) -> None:
        self._request_table = request_table
        self._biases: dict[int, _Biases] = {}
        self._biased_until = np.zeros(request_table.count, np.int32)
        self.strengths = np.zeros((request_table.count, 3), np.float32)
        self._penalised = np.zeros(request_table.count, np.bool_)

    def admit(self, new_request: NewRequest) -> None:
        row, s = new_request.row, new_request.sampling
        strengths = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        self.strengths[row] = strengths
        self._penalised[row] = strengths != (1, 0, 0)

        biases = [(token, bias, _FOREVER) for token, bias in s.logit_bias.items()]
        if s.min_tokens:
            end = new_request.prompt_len + s.min_tokens
            biases += [(token, -np.inf, end) for token in s.stop_ids]
        self._biased_until[row] = max((end for _, _, end in biases), default=0)
        if biases:
            token_ids, values, ends = zip(*biases, strict=True)
            self._biases[row] = _Biases(
                np.array(token_ids, np.int64), np.array(values, np.float32), np.array(ends)
            )

    def release(self, row: int) -> None:
        self._biases.pop(row, None)

    def biased(self, rows: Array) -> Array:
        due: Array = self._biased_until[rows] > self._request_table.min_computed[rows]
        return due

    def apply(self, logits: Tensor, rows: Array, offsets: Array, positions: Tensor) -> None:
        """Adjust [samples, vocabulary] logits in place, for the tokens due at `positions`."""
        biased = np.flatnonzero(self.biased(rows))
        if len(biased):
            self._add_biases(logits, biased, rows[biased], positions)
        penalised = np.flatnonzero(self._penalised[rows])
        if len(penalised):
            context = self._request_table.longest(rows[penalised], offsets[penalised])
            size = max(CHUNK_ELEMENTS // max(context, logits.shape[1]), 1)
            for start in range(0, len(penalised), size):
                chunk = penalised[start : start + size]
                self._penalise(logits, chunk, rows[chunk], positions, context)

    def _add_biases(self, logits: Tensor, chosen: Array, rows: Array, positions: Tensor) -> None:
        biases = [self._biases[row] for row in rows.tolist()]
        owners, _ = ragged(np.array([len(each.token_ids) for each in biases]))
        arrays = [
            chosen[owners],
            np.concatenate([each.token_ids for each in biases]),
            np.concatenate([each.values for each in biases]),
            np.concatenate([each.ends for each in biases]),
        ]
        samples, token_ids, values, ends = to_device(arrays, logits.device)
        due = torch.where(positions[samples] < ends, values, 0.0)
        logits.view(-1).index_add_(0, samples * logits.shape[1] + token_ids, due)

    def _penalise(
        self, logits: Tensor, chosen: Array, host_rows: Array, positions: Tensor, context: int
    ) -> None:
        """Repetition counts the prompt and the output; frequency and presence, the output alone."""
        arrays = [chosen, host_rows, self._request_table.prompt_lens[host_rows]]
        samples, rows, prompt_lens, strengths = to_device(
            [*arrays, self.strengths[host_rows]], logits.device
        )
        repetition, frequency, presence = strengths.T[:, :, None]  # [samples, 1] each
        history = self._request_table.tokens[rows, :context].long()  # [samples, context]
        index = torch.arange(context, device=logits.device)
        earlier = index < positions[samples, None]
        in_output = earlier & (index >= prompt_lens[:, None])

        scores = logits[samples]
        seen = torch.zeros_like(scores).scatter_add_(1, history, earlier.float()) > 0
        produced = torch.zeros_like(scores).scatter_add_(1, history, in_output.float())
        lowered = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(seen, lowered, scores)
        logits[samples] = scores - frequency * produced - presence * (produced > 0)
