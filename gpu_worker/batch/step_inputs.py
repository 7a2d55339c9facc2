"""What the host works out about a plan's entries before the step runs."""

import numpy as np

from gpu_worker.batch.layout import GraphShape, Layout, ragged, sample_lines
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.platform.copies import Array, downloader
from octavo_core.protocol.plan import Plan


class StepInputs:
    """Arrays go by the plan's entries. Only the layout has another order: decoding ones first."""

    def __init__(
        self,
        plan: Plan,
        drafts: Array,
        request_table: RequestTable,
        envelope: GraphShape | None = None,
    ) -> None:
        self.rows = rows = plan.rows.astype(np.intp)  # which NumPy indexes by with no conversion
        self.counts = counts = plan.counts
        self.steps = plan.steps
        self.drafts = drafts  # places for drafts in the batch
        self.advances = counts * np.int32(plan.steps)
        self.reaches = self.advances + drafts  # if every draft stands
        self.generations = request_table.generations[rows]
        self.positions = request_table.min_computed[rows]  # exact amid a prompt

        # An entry that reaches its last known token samples there, and after each draft.
        sampling = (request_table.uncomputed[rows] == counts) & request_table.generates
        self.spans = sampling * (1 + drafts)
        self.result_counts = self.spans * np.int32(plan.steps)
        self.first_results = self.result_counts.cumsum() - self.result_counts
        self.num_results = int(self.result_counts.sum())
        self.download_tokens = downloader(request_table.results.token_ids[: self.num_results])

        self.layout = self._lay_out(request_table, sampling, envelope)
        self._steady = self.layout.num_decodes == len(rows) == np.count_nonzero(sampling)
        self._key = _key(plan, drafts)

    def _lay_out(self, table: RequestTable, sampling: Array, envelope: GraphShape | None) -> Layout:
        """It also notes where each entry's tokens and samples have come to lie."""
        rows, counts, drafts = self.rows, self.counts, self.drafts
        decoding = counts == 1
        order = (~decoding).argsort(kind="stable")
        lens = (counts + drafts)[order]
        self.first_tokens = np.empty(len(order), np.int64)  # in the flat batch
        self.first_tokens[order] = lens.cumsum() - lens

        # A decoding token has a sample even amid a prompt, as padding. So where there are no
        # chunks, the samples are the tokens, and their hidden states need no gathering.
        requests, self.sample_offsets = ragged(np.maximum(self.spans, decoding)[order])
        self.sample_entries = entries = order[requests]
        samples = sample_lines(
            len(entries),
            rows=np.where(sampling, rows, table.spare)[entries],
            offsets=self.sample_offsets,
            spans=self.spans[entries] * (self.sample_offsets == 0),
            result_indices=self.first_results[entries],
            tokens=(self.first_tokens + counts - 1)[entries] + self.sample_offsets,
        )
        decodes = int(np.count_nonzero(decoding))
        rows, drafts = rows[order], drafts[order]
        return Layout.of(
            table, rows, lens, decodes, drafts=drafts, samples=samples, envelope=envelope
        )

    def reusable_for(self, plan: Plan, drafts: Array, envelope: GraphShape | None) -> bool:
        """Whether they are also those of the next plan, as they mostly are while streams decode."""
        same = _key(plan, drafts) == self._key and envelope == self.layout.envelope
        return self._steady and not plan.new_requests and same

    def advance(self, table: RequestTable) -> None:
        """Follow the device, which counts known tokens as computed, and drafts once accepted."""
        if not self._steady:
            table.uncomputed[self.rows] = np.maximum(table.uncomputed[self.rows] - self.counts, 1)
        table.min_computed[self.rows] += self.advances
        table.max_computed[self.rows] += self.reaches


def _key(plan: Plan, drafts: Array) -> tuple[object, ...]:
    return plan.steps, plan.rows.tobytes(), plan.counts.tobytes(), drafts.tobytes()
