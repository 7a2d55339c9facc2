"""A CPU's counterpart of the CUDA graph: the step is recorded once, and replayed by C.

One native call updates the request table, reads the batch from it, runs the layers, applies the LM
head to the tokens that are sampled, and writes the chosen tokens back. It returns to Python only at
a collective. Each call reads its number of rows as it runs, so no batch is padded.
"""

import numpy as np
from torch import Tensor

from gpu_worker.batch.layout import GraphShape, Layout
from gpu_worker.forward.step import RunStep, Step, StepOutput
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.recording import Buffers, Recording, RowCount


class NativeReplay:
    def __init__(
        self, step: Step, launcher: Launcher, max_tokens: int, incoming: Tensor | None
    ) -> None:
        """`incoming` is a [max_tokens, hidden] buffer, on a stage that is not the first."""
        self._table = table = step.table
        self._incoming = incoming
        once, self._requests, self._tokens = map(RowCount, (1, table.count, max_tokens))
        self._samples = RowCount(min(table.count * table.width, max_tokens))
        once.now.value = 1

        # Room for the largest batch. The native kernels read none of the host's counts.
        none = np.zeros(0, np.int32)
        shape = GraphShape(max_tokens, decodes=0, width=1, chunks=table.count)
        largest = Layout.of(table, none, none, num_decodes=0).padded(table, shape)
        requests, tensors = table.inputs.requests(table.count), largest.empty_tensors(table)
        batch = largest.batch(tensors, requests)
        samples, logits = table.inputs.samples(self._samples.most), None

        self._recording = recording = Recording(launcher, Buffers())
        with recording.record(once):
            step.apply_writes()
        with recording.record(self._requests):
            step.build_batch(requests, tensors)
        with recording.record(self._tokens):
            states = step.forward(batch, incoming)
        if step.chooses:
            with recording.record(self._samples):
                logits = step.choose(states.hidden, samples, gather=True)
        self._program = recording.program()
        self._output = StepOutput(states, logits)

    def prepare(self, layout: Layout, incoming: Tensor | None) -> RunStep:
        if layout.num_tokens > self._tokens.most:
            raise IndexError(f"A step has more than its budget of {self._tokens.most} tokens")
        self._requests.now.value = layout.num_requests
        self._tokens.now.value = layout.num_tokens
        self._samples.now.value = layout.num_samples
        layout.upload(self._table)
        if self._incoming is not None and incoming is not None:
            self._incoming[: layout.num_tokens] = incoming
        return self._run

    def _run(self) -> StepOutput:
        self._program()
        return self._output
