"""A model with its KV pool: give it a layout, and it returns hidden states."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gpu_worker.batch.layout import Layout, build_batch
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.forward.cuda_graph import (
    GraphCapture,
    GraphRunner,
    chunked_shapes,
    decode_shapes,
    launch_bound_tokens,
)
from gpu_worker.forward.native_replay import NativeReplay
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.models.model import ForwardOutput, Model
from gpu_worker.platform.copies import Array, to_device


class ModelForward:
    def __init__(
        self,
        model: Model,
        request_table: RequestTable,
        pool: KVPool,
        dtype: torch.dtype,
        aux_layers: Sequence[int] = (),
    ) -> None:
        self.model = model
        self.pool = pool
        self._request_table = request_table
        self._dtype = dtype
        self._aux_layers = aux_layers
        self._graphs: GraphRunner | None = None
        self.replay: NativeReplay | None = None

    def capture(
        self, record: GraphCapture, max_width: int, budget: int, mixed: bool = True
    ) -> None:
        """Record graphs for decoding requests of up to `max_width` tokens, and for prompt chunks.

        `budget` is the most tokens in a batch, and `mixed` is whether one can hold both kinds.
        """
        if not self.model.capturable:
            return
        requests = self._request_table.count
        tokens = min(budget, launch_bound_tokens(self.model.hidden_size))
        shapes = decode_shapes(requests, max_width)
        shapes += chunked_shapes(requests, max_width, tokens, mixed)
        incoming = None if self.model.first_stage else self.blank_hidden(max(shapes).tokens)
        self._graphs = GraphRunner(self._request_table, self._compute, record, shapes, incoming)

    def record(
        self, ops: NativeOps, settings: Mapping[str, Array], max_width: int, budget: int
    ) -> None:
        """On a CPU, record the one step that serves every batch. `settings` are the sampler's."""
        if not self.model.capturable:
            return
        incoming = None if self.model.first_stage else self.blank_hidden(budget)
        replay = NativeReplay(ops, self._request_table, self._forward, budget, incoming)
        if self.model.last_stage:
            samples = min(self._request_table.count * max_width, budget)
            replay.add_sampling(self.model.logits, settings, samples)
        self.replay = replay

    def blank_hidden(self, tokens: int) -> Tensor:
        shape = (tokens, self.model.hidden_size)
        return torch.zeros(shape, dtype=self._dtype, device=self._request_table.device)

    def run(self, layout: Layout, incoming: Tensor | None = None) -> ForwardOutput:
        """The next run may overwrite its tensors."""
        if self.replay:
            return self.replay.run(layout, incoming)
        if self._graphs and (shape := self._graphs.shape_for(layout)):
            return self._graphs.replay(shape, layout, incoming)
        indices = to_device(layout.indices(self._request_table), self._request_table.device)
        return self._compute(layout, indices, incoming)

    def _compute(
        self, layout: Layout, indices: Sequence[Tensor], incoming: Tensor | None
    ) -> ForwardOutput:
        return self._forward(build_batch(self._request_table, layout, indices), incoming)

    def _forward(self, batch: ForwardBatch, incoming: Tensor | None) -> ForwardOutput:
        return self.model.forward(batch, self.pool.caches, incoming, self._aux_layers)
