"""What a plan asks of all data-parallel attention ranks, from which each finds the same shapes.

A captured exchange has a fixed size, so the ranks must pad a step alike. They all have the whole
plan, and take the most that any of them computes: no word passes between them for that.
"""

from dataclasses import dataclass

import numpy as np

from gpu_worker.batch.layout import GraphShape
from gpu_worker.platform.copies import Array
from octavo_core.protocol.plan import Plan


@dataclass(frozen=True, slots=True, eq=False)
class DPMetadata:
    """Arrays go by the entries of the whole plan, this rank's among them."""

    owners: Array  # the attention rank of each
    counts: Array
    drafts: Array

    @staticmethod
    def of(plan: Plan, attention_ranks: int) -> "DPMetadata | None":
        """None if no rank computes anything."""
        if not len(plan.rows):
            return None
        return DPMetadata(plan.rows % attention_ranks, plan.counts, plan.drafts)

    def envelope(self) -> GraphShape:
        """A shape that holds the step of every rank."""
        decoding, lens = self.counts == 1, self.counts + self.drafts
        return GraphShape(
            tokens=self._most(lens),
            decodes=self._most(decoding),
            width=int(lens[decoding].max(initial=1)),
            chunks=self._most(~decoding),
            samples=self._most(np.where(decoding, lens, 1)),
        )

    def _most(self, values: Array) -> int:
        return int(np.bincount(self.owners, values).max())
