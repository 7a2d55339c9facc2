"""Log-probabilities of sampled tokens and of prompts.

They are the model's own, taken before any bias, penalty, mask or temperature, so they mean the
same whatever the request's settings.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.models.model import Model
from gpu_worker.platform.copies import Array, to_device, to_host
from octavo_core.protocol.plan import NewRequest
from octavo_core.protocol.request import Logprobs

# A prompt's logits are made this many positions at a time: all at once could take gigabytes.
PROMPT_CHUNK = 256
_UNWANTED = -1


@dataclass(frozen=True, slots=True, eq=False)
class Distributions:
    """The log-softmax of the samples whose requests asked, kept while their logits change."""

    logprobs: Tensor  # [asking samples, vocabulary]
    samples: Tensor  # [asking samples]
    spans: list[tuple[int, int, int]]  # each entry, its samples and its alternatives

    def report(self, token_ids: Tensor) -> dict[int, Logprobs]:
        """By entry. Like every copy to the host, they are filled in once the step is done."""
        most = max(alternatives for _, _, alternatives in self.spans)
        chosen = token_ids[self.samples].clamp(min=0)
        chosen_values, top_ids, top = map(to_host, _summarise(self.logprobs, chosen, most))
        reports, start = {}, 0
        for entry, count, k in self.spans:
            span = slice(start, start + count)
            reports[entry] = Logprobs(chosen_values[span], top_ids[span, :k], top[span, :k])
            start += count
        return reports


class LogprobsReporter:
    def __init__(self, request_table: RequestTable, model: Model) -> None:
        self._request_table = request_table
        self._model = model
        # How many alternatives each row wants.
        self._for_output = np.full(request_table.count, _UNWANTED)
        self._for_prompt = np.full(request_table.count, _UNWANTED)

    def admit(self, new_request: NewRequest) -> None:
        s = new_request.sampling
        self._for_output[new_request.row] = _UNWANTED if s.logprobs is None else s.logprobs
        delivered = len(new_request.token_ids) > new_request.prompt_len  # with the first token
        unwanted = s.prompt_logprobs is None or delivered
        self._for_prompt[new_request.row] = _UNWANTED if unwanted else s.prompt_logprobs

    def release(self, row: int) -> None:
        self._for_output[row] = self._for_prompt[row] = _UNWANTED

    def wanted(self, rows: Array) -> bool:
        """Whether any of them asks for the logprobs of its output."""
        return bool((self._for_output[rows] != _UNWANTED).any())

    def keep(self, logits: Tensor, inputs: StepInputs) -> Distributions | None:
        alternatives: Array = self._for_output[inputs.rows]
        asking = (alternatives != _UNWANTED) & (inputs.samples > 0)
        if not asking.any():
            return None
        [samples] = to_device([np.flatnonzero(asking[inputs.sample_entries])], logits.device)
        spans = [
            (entry, int(inputs.samples[entry]), int(alternatives[entry]))
            for entry in np.flatnonzero(asking).tolist()
        ]
        return Distributions(logits[samples].log_softmax(dim=1), samples, spans)

    def of_prompts(self, hidden: Tensor, inputs: StepInputs) -> dict[int, Logprobs]:
        """By entry, for the prompt tokens that its chunk predicts."""
        reports = {}
        for entry in np.flatnonzero(self._for_prompt[inputs.rows] != _UNWANTED).tolist():
            row, position = int(inputs.rows[entry]), int(inputs.positions[entry])
            count = min(inputs.counts[entry], self._request_table.prompt_lens[row] - 1 - position)
            if count > 0:
                first = inputs.first_tokens[entry]
                predicted = self._request_table.tokens[row, position + 1 : position + 1 + count]
                alternatives = int(self._for_prompt[row])
                reports[entry] = self._score(hidden[first : first + count], predicted, alternatives)
        return reports

    def _score(self, hidden: Tensor, token_ids: Tensor, alternatives: int) -> Logprobs:
        chunks = [
            slice(start, start + PROMPT_CHUNK) for start in range(0, len(hidden), PROMPT_CHUNK)
        ]
        parts = [
            _summarise(self._model.logits(hidden[at]).log_softmax(1), token_ids[at], alternatives)
            for at in chunks
        ]
        return Logprobs(*(to_host(torch.cat(column)) for column in zip(*parts, strict=True)))


def _summarise(logprobs: Tensor, chosen: Tensor, alternatives: int) -> tuple[Tensor, ...]:
    """The fields of `Logprobs`, from [positions, vocabulary]."""
    top, top_ids = logprobs.topk(min(alternatives, logprobs.shape[1]), dim=1)
    return logprobs.gather(1, chosen.long()[:, None])[:, 0], top_ids.int(), top
