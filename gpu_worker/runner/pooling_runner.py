"""The model runner of a decoder that embeds or reranks.

Its steps stop at the hidden states. The pooler then reduces each chunk, and a row keeps what its
chunks have come to until the last of them.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.engine import LaunchedStep
from gpu_worker.platform.copies import Array, to_device, to_host
from gpu_worker.pooling.output import by_entry
from gpu_worker.pooling.pooler import Pooler
from gpu_worker.runner.model_runner import ForwardPass, ModelRunner
from octavo_core.protocol.plan import StepResult


class PoolingRunner(ModelRunner):
    def __init__(self, pooler: Pooler, **parts: Any) -> None:
        super().__init__(**parts)
        self._pooler = pooler
        self._row_states = []  # there are no logits to mask or to report
        self._so_far: dict[int, Tensor] = {}  # by row

    @torch.inference_mode()
    def collect(self, forward: ForwardPass) -> LaunchedStep:
        inputs = forward.inputs
        ended = self._pool(forward.states.hidden, inputs) if len(inputs.rows) else None
        step = super().collect(forward)
        return _PooledStep(step, *ended) if ended else step

    def _pool(self, hidden: Tensor, inputs: StepInputs) -> tuple[list[int], Array] | None:
        """The entries that reach the end of their prompts, if any do, and their vectors."""
        entries = inputs.first_tokens.argsort()  # in the order of the batch
        rows, counts, computed = (
            x[entries] for x in (inputs.rows, inputs.counts, inputs.positions)
        )
        lengths = self.request_table.prompt_lens[rows]
        reduced, ended = self._pooler.reduce(hidden, counts, computed), computed + counts == lengths
        # A row begins at 0 unless it has a cached prefix, which only last-token pooling is given.
        for at in np.flatnonzero((computed > 0) | ~ended) if self._pooler.reads_all else ():
            earlier = self._so_far.pop(row := rows.item(at), None)
            if computed[at] and earlier is not None:
                reduced[at] = self._pooler.merge(earlier, reduced[at])
            if not ended[at]:
                self._so_far[row] = reduced[at].clone()
        if not ended.any():
            return None
        [picks] = to_device([np.flatnonzero(ended)], hidden.device)
        vectors = self._pooler.finish(reduced.index_select(0, picks), lengths[ended])
        return entries[ended].tolist(), to_host(vectors)


@dataclass(frozen=True, slots=True)
class _PooledStep:
    step: LaunchedStep
    entries: list[int]
    vectors: Array  # a copy in flight

    def done(self) -> bool:
        return self.step.done()

    def result(self) -> StepResult:
        result = self.step.result()
        pooled, errors = by_entry(self.entries, self.vectors)
        return replace(result, pooled=pooled, errors=errors)
