"""Drafts from a head that reads the model's hidden states: a multi-token head, or EAGLE-3.

Those states last only a step, so the head *follows* every step, drafts or not: it writes its KV for
the step's tokens, and keeps each row's newest features. k drafts are then k passes of one token a
row, which draw with the same noise as the model.

Its KV lies in the model's own blocks. At position i it depends on the token at i + 1, so the
scheduler shares a block only between requests that also agree on the token after it.
"""

from collections.abc import Sequence

import numpy as np
import torch

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.batch.layout import GraphShape, Layout, sample_lines
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.forward.cuda_graph import MAX_DECODE_TOKENS, GraphCapture
from gpu_worker.forward.model_forward import ModelForward
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.ops import Ops
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.models.draft_head import DraftHead
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array, to_device
from gpu_worker.speculation.drafter import Drafter
from gpu_worker.speculation.head_steps import DraftStep, FollowStep, HeadState
from octavo_core.protocol.plan import Plan


class RemoteHead(Drafter):
    """On a stage before the last. It names the hidden states that this stage must pass on."""

    on_last_stage = True

    def __init__(self, aux_layers: Sequence[int]) -> None:
        self.aux_layers = aux_layers

    def propose(self, rows: Array, wanted: Array) -> None:
        """The last stage does."""


class HeadDrafter(Drafter):
    on_last_stage = True

    def __init__(
        self,
        head: DraftHead,
        aux_layers: Sequence[int],
        table: RequestTable,
        pool: KVPool,
        ops: Ops,
        dtype: torch.dtype,
        budget: int,
    ) -> None:
        """Its caches are the last of `pool`. With no `aux_layers` it reads the final state."""
        self.aux_layers = aux_layers
        self._table, self._budget = table, budget
        shape = max(budget, MAX_DECODE_TOKENS), max(len(aux_layers), 1) * head.hidden_size
        states = torch.zeros(shape, dtype=dtype, device=table.device)
        self._state = state = HeadState(table, states, head.hidden_size)
        caches = pool.caches[-len(head.cache_specs) :]
        follow = FollowStep(model=head, caches=caches, table=table, ops=ops, state=state)
        draft = DraftStep(model=head, caches=caches, table=table, ops=ops, state=state)
        self.follower = ModelForward(follow, pool, dtype)
        self.model_forward = ModelForward(draft, pool, dtype)

    def capture(self, record: GraphCapture) -> None:
        self.follower.capture(record, self._table.width, self._budget)
        self.model_forward.capture(record, max_width=1, budget=0)

    def record(self, launcher: Launcher) -> None:
        self.follower.record(launcher, self._budget)
        self.model_forward.record(launcher, self._table.count)

    def track(self, plan: Plan) -> None:
        if plan.steps > 1:
            raise ValueError(f"Plan {plan.number} has several steps, which a head cannot follow")
        if plan.new_requests:
            admitted = np.array([(new.row, new.computed) for new in plan.new_requests], np.int32)
            rows, cached = to_device(list(admitted.T), self._table.device)
            self._state.followed.index_put_((rows,), cached)

    def observe(self, inputs: StepInputs, output: ForwardOutput) -> None:
        layout = inputs.layout
        states = [each[: layout.num_tokens] for each in output.aux or (output.hidden,)]
        torch.cat(states, dim=1, out=self._state.states[: layout.num_tokens])
        self.follower.prepare(layout)()

    def propose(self, rows: Array, wanted: Array) -> None:
        self.propose_among(None, rows, wanted)

    def propose_among(self, dp: DPMetadata | None, rows: Array, wanted: Array) -> None:
        """Where attention ranks share the head's experts, each takes part in every pass."""
        table = self._table
        dp = dp if self.model_forward.model.exchanges else None
        table.put(table.drafted, rows, np.zeros_like(rows))
        wanted = wanted * (table.min_computed[rows] > 0)  # else there is no position before
        # The rows change only when one has all its drafts, so the passes between share an upload.
        done = 0
        for depth in sorted(set((dp.drafts if dp else wanted).tolist()) - {0}):
            layout = self._layout(rows[wanted >= depth], _envelope(dp, depth) if dp else None)
            run_step = self.model_forward.prepare(layout, growth=depth - 1)
            for _ in range(done, depth):
                run_step()
            done = depth

    def _layout(self, rows: Array, envelope: GraphShape | None) -> Layout:
        count, lens = len(rows), np.ones_like(rows)
        samples = sample_lines(count, rows=rows, spans=1, tokens=np.arange(count))
        return Layout.of(
            self._table, rows, lens, count, offsets=-1, samples=samples, envelope=envelope
        )


def _envelope(dp: DPMetadata, depth: int) -> GraphShape:
    most = int(np.bincount(dp.owners[dp.drafts >= depth]).max())
    return GraphShape(most, decodes=most, width=1, samples=most)
