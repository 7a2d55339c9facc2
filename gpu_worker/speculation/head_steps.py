"""The two steps of a head: one follows the model, and one makes a draft.

Like the model's step they never wait for the device, so they are captured and replayed too. The
head's token at a position is the model's at the next, which a shifted view of the table gives.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.forward.step import Step
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.step import BatchTensors, Requests, Samples
from gpu_worker.models.draft_head import DraftHead
from gpu_worker.models.model import ForwardOutput


class HeadState:
    """What the steps keep on the device. Rows are those of the request table, the spare one too."""

    def __init__(self, table: RequestTable, states: Tensor, hidden_size: int) -> None:
        rows = len(table.computed)
        self.states = states  # [most tokens, width]: the model's, of the step being followed
        self.followed = torch.zeros_like(table.computed)  # as `computed` was before that step
        self.features = states.new_zeros(rows, hidden_size)  # of the last token that has KV
        self.feedback = states.new_zeros(rows, hidden_size)  # the head's output for its last draft
        # At the end of a row this is the next row's first token, which is as valid an id as any.
        tokens = table.tokens
        self.next_tokens = tokens.as_strided(
            tokens.shape, tokens.stride(), tokens.storage_offset() + 1
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class FollowStep(Step):
    """Writes the head's KV for the batch that the model has just run and sampled from.

    Behind a rejected draft it writes junk, as the model does, and a later step replaces that.
    """

    model: DraftHead
    state: HeadState

    def build_batch(self, requests: Requests, out: BatchTensors) -> None:
        table, state = self.table, self.state
        before = table.unshifted._replace(tokens=state.next_tokens, computed=state.followed)
        self.ops.build_batch(before, table.block_size, requests, out)

    def forward(self, batch: ForwardBatch, incoming: Tensor | None) -> ForwardOutput:
        features = self.model.features(self.state.states[: len(batch.token_ids)], batch)
        self.model.store(features, self.caches, batch)
        return ForwardOutput(features)

    def choose(self, hidden: Tensor, samples: Samples, gather: bool) -> None:
        """Keep the features from which each row's next input was sampled."""
        state, computed = self.state, self.table.computed

        def keep(rows: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
            sampled = computed.index_select(0, rows)
            accepted = sampled - state.followed.index_select(0, rows)
            # All the samples of a row write the same values.
            state.features.index_put_((rows,), hidden.index_select(0, tokens - offsets + accepted))
            state.followed.index_put_((rows,), sampled)
            return rows

        on_host(keep, samples.rows, beside=(samples.offsets, samples.tokens))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class DraftStep(Step):
    """Adds a draft to each row. A request has one token, at the position before its newest."""

    model: DraftHead
    state: HeadState
    drafting: bool = True

    def build_batch(self, requests: Requests, out: BatchTensors) -> None:
        ahead = self.table.unshifted._replace(tokens=self.state.next_tokens)
        self.ops.build_batch(ahead, self.table.block_size, requests, out, True)

    def forward(self, batch: ForwardBatch, incoming: Tensor | None) -> ForwardOutput:
        state, drafted = self.state, self.table.drafted
        assert batch.rows is not None

        # A first draft writes KV that other requests may share. So a row that could choose no
        # token, and comes to its first draft again, must find the model's features again.
        def recall(features: Tensor, rows: Tensor) -> Tensor:
            later = drafted.index_select(0, rows)[:, None] > 0
            return torch.where(later, state.feedback.index_select(0, rows), features, out=features)

        def remember(feedback: Tensor, rows: Tensor) -> Tensor:
            state.feedback.index_put_((rows,), feedback)
            return feedback

        features = on_host(recall, self.ops.embed(state.features, batch.rows), beside=[batch.rows])
        hidden, (feedback,) = self.model.forward(batch, self.caches, features)
        on_host(remember, feedback, beside=[batch.rows])
        return ForwardOutput(hidden)
