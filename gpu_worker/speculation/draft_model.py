"""Drafts from a small model, which draws with the same noise as the large one.

It has its own KV pool, addressed by the same block ids, so the scheduler's block pool serves both.
That pool is filled lazily: a row's KV is brought up to date only when the row is asked for drafts,
so a server that has stopped drafting pays nothing. The host keeps what this takes:

- for each row, its *lag*: how many of the tokens before its next input may lack draft KV;
- for each block, whether its draft KV is complete, which gives the draft model prefix hits too.

Its KV never leaves the device. A block that is loaded from a tier or a peer counts as incomplete,
so replicas with and without a draft model can share KV.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.batch.layout import Layout, sample_lines
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kv_cache.spec import LayerCache
from gpu_worker.models.model import ForwardOutput, Model
from gpu_worker.platform.copies import Array
from gpu_worker.speculation.drafter import Drafter
from octavo_core.protocol.plan import Plan
from octavo_core.protocol.replica import ReplicaSpec

# So few missing tokens ride along with the first draft, and need no pass of their own.
SHORT_LAG = 3


class VocabPadded:
    """A model made to take and give the ids of another, whose vocabulary is padded differently."""

    def __init__(self, model: Model, own_size: int, wanted_size: int) -> None:
        self.layer_indices = model.layer_indices
        self.cache_specs = model.cache_specs
        self.exchanges = model.exchanges
        self.first_stage = model.first_stage
        self.last_stage = model.last_stage
        self.hidden_size = model.hidden_size
        self.capturable = model.capturable
        self._model = model
        self._own_size = own_size
        self._wanted_size = wanted_size

    def forward(
        self,
        batch: ForwardBatch,
        caches: Sequence[LayerCache],
        hidden: Tensor | None = None,
        aux_layers: Sequence[int] = (),
    ) -> ForwardOutput:
        on_host(lambda token_ids: token_ids.clamp_(max=self._own_size - 1), batch.token_ids)
        return self._model.forward(batch, caches, hidden, aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return on_host(self._pad, self._model.logits(hidden), self._wanted_size)

    def _pad(self, logits: Tensor) -> Tensor:
        return F.pad(logits, (0, self._wanted_size - self._own_size), value=-torch.inf)


class ModelDrafter(Drafter):
    def __init__(
        self,
        model_forward: ModelForward,
        request_table: RequestTable,
        spec: ReplicaSpec,
        context: int,
    ) -> None:
        """`context` is the draft model's own, which may be shorter than the replica's."""
        self.model_forward = model_forward
        self._request_table = request_table
        self._budget = spec.max_num_batched_tokens
        self._context = context
        self._block_size = spec.model.block_size
        # Its own recurrent state is in no snapshot, so it reads every prompt from the start.
        self._shares_blocks = not model_forward.pool.slots.numel()
        self._lags = np.zeros(request_table.count, np.int32)
        self._blocks: list[list[int]] = [[] for _ in range(request_table.count)]
        self._complete = np.zeros(spec.num_blocks, np.bool_)
        self._complete_blocks = np.zeros(request_table.count, np.int32)  # leading ones, by row

    def capture(self, record: GraphCapture) -> None:
        self.model_forward.capture(record, 1 + SHORT_LAG, self._budget)

    def record(self, launcher: Launcher) -> None:
        budget = max(self._budget, self._request_table.count * (1 + SHORT_LAG))
        self.model_forward.record(launcher, budget)

    def track(self, plan: Plan) -> None:
        for changes in plan.kv_changes:
            for load in changes.loads:
                self._complete[load.entries.block_ids] = False
        for new_request in plan.new_requests:
            self._lags[new_request.row] = new_request.computed
            self._blocks[new_request.row] = []
            self._complete_blocks[new_request.row] = 0
        # With a draft model there is one cache group, so each row's blocks arrive in order.
        table = self._request_table
        for row, block in zip(plan.block_rows.tolist(), plan.block_ids.tolist(), strict=True):
            self._blocks[row].append(block)
            if len(self._blocks[row]) * self._block_size > table.min_computed[row]:
                self._complete[block] = False  # no prefix hit: it is about to be written
        plain = plan.drafts == 0
        self._lags[plan.rows[plain]] += plan.counts[plain] * plan.steps

    def propose(self, rows: Array, wanted: Array) -> None:
        request_table = self._request_table
        request_table.put(request_table.drafted, rows, np.zeros_like(rows))
        depths = np.clip(self._context - request_table.max_computed[rows], 0, wanted)
        self._catch_up(rows[depths > 0])
        depths[self._lags[rows] > SHORT_LAG] = 0  # the rest of their prompts must wait a step

        # The first pass brings the missing tokens along. The others change only when a row is done.
        done = 0
        for depth in sorted({1, *depths.tolist()} - {0}):
            if len(going := rows[depths >= depth]):
                self._draft(going, self._lags[going] * (done == 0), done, depth)
            done = depth

        # A row that has drafted lacks at most its last draft, which was never an input.
        self._lags[rows] = np.where(depths > 0, 1, self._lags[rows] + 1)

    def _draft(self, rows: Array, lags: Array, done: int, depth: int) -> None:
        """Take rows from `done` drafts to `depth`, with one upload."""
        table, lens = self._request_table, 1 + lags
        samples = sample_lines(len(rows), rows=rows, spans=1, tokens=lens.cumsum() - 1)
        layout = Layout.of(table, rows, lens, len(rows), offsets=-lags, samples=samples)
        run_step = self.model_forward.prepare(layout, growth=depth - 1)
        for _ in range(done, depth):
            run_step()

    def _catch_up(self, rows: Array) -> None:
        """Compute missing KV, within one step's budget, for the rows nearest to drafting first."""
        budget, chunks = self._budget, []
        for row in rows[np.argsort(self._lags[rows], kind="stable")].tolist():
            if self._shares_blocks:
                self._skip_complete_blocks(row)
            lag = int(self._lags[row])
            if lag > SHORT_LAG and budget:
                count = min(lag, budget)
                chunks.append((row, -lag, count))
                budget -= count
                self._lags[row] -= count
            # As in a plan, one request may read what another in the same batch writes.
            self._mark_complete_blocks(row)
        if chunks:
            chunk_rows, offsets, lens = np.array(chunks, np.int32).T
            layout = Layout.of(self._request_table, chunk_rows, lens, 0, offsets=offsets)
            self.model_forward.prepare(layout)()

    def _skip_complete_blocks(self, row: int) -> None:
        request_table = self._request_table
        blocks, count = self._blocks[row], int(self._complete_blocks[row])
        while count < len(blocks) and self._complete[blocks[count]]:
            count += 1
        self._complete_blocks[row] = count
        self._lags[row] = min(
            self._lags[row], request_table.max_computed[row] - count * self._block_size
        )

    def _mark_complete_blocks(self, row: int) -> None:
        request_table = self._request_table
        known = int(self._complete_blocks[row])
        count = int(request_table.min_computed[row] - self._lags[row]) // self._block_size
        if count > known:
            self._complete[self._blocks[row][known:count]] = True
            self._complete_blocks[row] = count
