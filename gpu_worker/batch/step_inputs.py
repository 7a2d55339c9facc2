"""What the host works out about a plan's entries before the step runs."""

import numpy as np

from gpu_worker.batch.layout import Layout, ragged
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array
from octavo_core.protocol.plan import Plan


class StepInputs:
    """Arrays go by the plan's entries. Only the layout has another order: decoding ones first."""

    def __init__(self, plan: Plan, drafts: Array, request_table: RequestTable) -> None:
        self.rows = plan.rows
        self.counts = plan.counts
        self.drafts = drafts  # places for drafts in the batch
        self.generations = request_table.generations[plan.rows]
        self.positions = request_table.min_computed[plan.rows]  # exact amid a prompt

        decoding = plan.counts == 1
        order = (~decoding).argsort(kind="stable")
        lens = (plan.counts + drafts)[order]
        self.layout = Layout.of(
            request_table,
            plan.rows[order],
            np.zeros(len(lens), np.int32),
            lens,
            int(np.count_nonzero(decoding)),
        )
        self.first_tokens = np.empty(len(order), np.int64)  # in the flat batch
        self.first_tokens[order] = lens.cumsum() - lens

        # An entry that reaches its last known token samples there, and after each draft.
        self.samples = (request_table.uncomputed[plan.rows] == plan.counts) * (1 + drafts)
        self.first_samples = self.samples.cumsum() - self.samples
        self.sample_entries, self.sample_offsets = ragged(self.samples)

    def sampled_tokens(self) -> Array:
        """For each sample, the token of the flat batch whose logits it is drawn from."""
        last_known = self.first_tokens + self.counts - 1
        tokens: Array = last_known[self.sample_entries] + self.sample_offsets
        return tokens
