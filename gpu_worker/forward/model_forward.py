"""A model with its KV pool: give it a layout, and it has the fastest way to run that step."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.batch.layout import Layout
from gpu_worker.forward.cuda_graph import (
    WEIGHT_BOUND_TOKENS,
    GraphCapture,
    GraphRunner,
    chunked_shapes,
    decode_shapes,
    launch_bound_tokens,
)
from gpu_worker.forward.native_replay import NativeReplay
from gpu_worker.forward.step import RunStep, Step, StepOutput
from gpu_worker.kernels.forward_batch import ImageTokens
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.models.model import ForwardOutput


class ModelForward:
    def __init__(self, step: Step, pool: KVPool, dtype: torch.dtype) -> None:
        self.model = step.model
        self.lora = step.lora
        self.pool = pool
        self._step = step
        self._request_table = step.table
        self._dtype = dtype
        self._graphs: GraphRunner | None = None
        self.replay: NativeReplay | None = None

    def capture(self, record: GraphCapture, max_width: int, budget: int) -> None:
        """Record graphs for decoding requests of up to `max_width` tokens, and for prompt chunks.

        `budget` is the most tokens in a batch with chunks, or 0 if none has any.
        """
        if not self.model.capturable:
            return
        requests, drafting = self._request_table.count, self._step.drafting
        tokens = min(budget, launch_bound_tokens(self.model.hidden_size))
        shapes = decode_shapes(requests, max_width)
        if budget:
            shapes += chunked_shapes(requests, max_width, tokens, mixed=not drafting)
        if drafting:  # it samples once for a decoding request, and never for a chunk
            shapes = [shape._replace(samples=shape.decodes) for shape in shapes]
        incoming = None if self.model.first_stage else self.blank_hidden(max(shapes).tokens)
        self._graphs = GraphRunner(self._step, record, shapes, incoming)

    def record(self, launcher: Launcher, budget: int) -> None:
        """On a CPU, record the one step that serves every batch."""
        if self.model.capturable:
            incoming = None if self.model.first_stage else self.blank_hidden(budget)
            self.replay = NativeReplay(self._step, launcher, budget, incoming)

    def blank_hidden(self, tokens: int) -> Tensor:
        shape = (tokens, self.model.hidden_size)
        return torch.zeros(shape, dtype=self._dtype, device=self._request_table.device)

    def logits(self, hidden: Tensor, tokens: slice) -> Tensor:
        """Of a run of tokens of the last step, from all its hidden states."""
        if not self.lora:
            return self.model.logits(hidden[tokens])
        picks = torch.arange(tokens.start, tokens.stop, dtype=torch.int32, device=hidden.device)
        return self._step.logits(hidden[tokens], picks)

    def prepare(
        self,
        layout: Layout,
        incoming: Tensor | None = None,
        growth: int = 0,
        samples_only: bool = False,
    ) -> RunStep:
        """Upload a layout. Its step must run at once, and may run again on its own tokens.

        `growth` is how far that may take a context beyond what the host counts for the first run.
        A layout may be empty if it has an envelope: the step then only serves the other ranks.
        `samples_only` says that nobody will read its hidden states.
        """
        if self.replay and layout.num_tokens:
            return self.replay.prepare(layout, incoming)
        if self._graphs and (replay := self._graphs.prepare(layout, incoming)):
            return replay
        if layout.envelope and not layout.num_tokens:
            return partial(self._serve_experts, layout.envelope.tokens)
        # The last MLP then skips the other tokens, unless other ranks expect them in an exchange.
        samples_only &= layout.num_tokens > WEIGHT_BOUND_TOKENS and not layout.envelope
        bounded = layout.bounded(self._request_table, growth)
        return self._prepare_eager(bounded, incoming, samples_only)

    def prepare_with_images(
        self, layout: Layout, incoming: Tensor | None, images: ImageTokens
    ) -> RunStep:
        """As `prepare`, for a step that is always eager and runs once."""
        # Other attention ranks may replay a graph, whose exchanges are padded to its shape.
        if layout.envelope and self._graphs and (shape := self._graphs.shape_for(layout)):
            layout = replace(layout, envelope=shape)
        layout = layout.bounded(self._request_table, 0)
        layout.upload(self._request_table)
        return partial(self._step, layout, incoming, images)

    def _serve_experts(self, most_tokens: int) -> StepOutput:
        self._request_table.flush()
        for experts in self.model.exchanges:
            experts.serve(most_tokens)
        return StepOutput(ForwardOutput(self.blank_hidden(0)), None)

    def _prepare_eager(
        self, layout: Layout, incoming: Tensor | None, samples_only: bool
    ) -> RunStep:
        layout.upload(self._request_table)
        return partial(self._step, layout, incoming, None, samples_only)
