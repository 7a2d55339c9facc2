"""Log-probabilities of sampled tokens and of prompts.

They are the model's own, taken before any bias, penalty, mask or temperature, so they mean the
same whatever the request's settings. A step's `choose` kernel works out those of its samples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.platform.copies import Array, to_host
from gpu_worker.sampling.sampler import count_alternatives
from octavo_core.api.limits import MAX_LOGPROBS
from octavo_core.protocol.plan import NewRequest
from octavo_core.protocol.request import Logprobs

# A prompt's logits are made this many positions at a time: all at once could take gigabytes.
PROMPT_CHUNK = 256


@dataclass(frozen=True, slots=True, eq=False)
class OutputLogprobs:
    """A copy of `Results.logprobs`, which is filled in once the plan is done."""

    values: Array
    alternatives: dict[int, int]  # for each entry that asked

    def by_entry(self, firsts: Array, counts: Array) -> dict[int, Logprobs]:
        reports = {}
        for entry, k in self.alternatives.items():
            own = self.values[firsts[entry] :][: counts[entry]]
            ids = own[:, 1 + MAX_LOGPROBS :][:, :k].astype(np.int32)
            reports[entry] = Logprobs(own[:, 0].copy(), ids, own[:, 1 : 1 + k].copy())
        return reports


class LogprobsReporter:
    def __init__(
        self,
        request_table: RequestTable,
        logits: Callable[[Tensor, slice], Tensor],
        vocab_size: int,
    ) -> None:
        """`logits` takes a step's hidden states, and the run of them that is wanted."""
        self._request_table = request_table
        self._logits = logits
        self._vocab_size = vocab_size
        # For each row that asks, how many alternatives.
        self._for_output: dict[int, int] = {}
        self._for_prompt: dict[int, int] = {}

    @property
    def scores_prompts(self) -> bool:
        return bool(self._for_prompt)

    def admit(self, new_request: NewRequest) -> None:
        row, s = new_request.row, new_request.sampling
        self.release(row)
        if (alternatives := count_alternatives(s, self._vocab_size)) is not None:
            self._for_output[row] = alternatives
        delivered = len(new_request.token_ids) > new_request.prompt_len  # with the first token
        if s.prompt_logprobs is not None and not delivered:
            self._for_prompt[row] = s.prompt_logprobs

    def release(self, row: int) -> None:
        self._for_output.pop(row, None)
        self._for_prompt.pop(row, None)

    def of_outputs(self, inputs: StepInputs) -> OutputLogprobs | None:
        """Start their copy to the host, if any entry that samples has asked."""
        asking = {e: k for e, k in _by_entry(self._for_output, inputs) if inputs.spans[e]}
        if not asking:
            return None
        values = self._request_table.results.logprobs[: inputs.num_results]
        return OutputLogprobs(to_host(values), asking)

    def of_prompts(self, hidden: Tensor, inputs: StepInputs) -> dict[int, Logprobs]:
        """By entry, for the prompt tokens that its chunk predicts."""
        reports = {}
        for entry, alternatives in _by_entry(self._for_prompt, inputs):
            row, position = int(inputs.rows[entry]), int(inputs.positions[entry])
            count = min(inputs.counts[entry], self._request_table.prompt_lens[row] - 1 - position)
            if count > 0:
                first = int(inputs.first_tokens[entry])
                predicted = self._request_table.tokens[row, position + 1 : position + 1 + count]
                reports[entry] = self._score(hidden, first, predicted, alternatives)
        return reports

    def _score(self, hidden: Tensor, first: int, token_ids: Tensor, alternatives: int) -> Logprobs:
        parts = []
        for start in range(0, len(token_ids), PROMPT_CHUNK):
            chosen = token_ids[start : start + PROMPT_CHUNK]
            at = slice(first + start, first + start + len(chosen))
            parts.append(_summarise(self._logits(hidden, at).log_softmax(1), chosen, alternatives))
        return Logprobs(*(to_host(torch.cat(column)) for column in zip(*parts, strict=True)))


def _by_entry(by_row: dict[int, int], inputs: StepInputs) -> list[tuple[int, int]]:
    rows = inputs.rows.tolist() if by_row else []
    return [(entry, by_row[row]) for entry, row in enumerate(rows) if row in by_row]


def _summarise(logprobs: Tensor, chosen: Tensor, alternatives: int) -> tuple[Tensor, ...]:
    """The fields of `Logprobs`, from [positions, vocabulary]."""
    top, top_ids = logprobs.topk(min(alternatives, logprobs.shape[1]), dim=1)
    return logprobs.gather(1, chosen.long()[:, None])[:, 0], top_ids.int(), top
