"""What each API key has been served and the rows that it holds, as arrays by the key's slot.

This is the virtual token counter of weighted fair queueing. A key's counter grows by the tokens
that it is served, divided by its weight, and the key with the lowest goes next. Tokens are those
generated, and those of prompts unless they were cached or are being recomputed.
"""

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.replica import ReplicaSpec
from scheduler_svc.core.row_table import Mask, Rows

ByKey = NDArray[np.float64]

# A row counts as the tokens of so many steps, before it has generated them. Otherwise a key that
# is one token behind would take every free row, and the keys would run in long turns.
LOOKAHEAD_STEPS = 64
MAX_DEBTS = 1024  # of keys that have no request here
_NOBODY = 0  # the slot that owns the vacant rows


class Shares:
    def __init__(self, spec: ReplicaSpec) -> None:
        self.weights: ByKey = np.zeros(2)  # 0 in a free slot
        self.costs: ByKey = np.zeros(2)  # of a token: 1 / weight
        self.served: ByKey = np.zeros(2)  # the counters
        self.rows: ByKey = np.zeros(2)
        self.waits: Mask = np.zeros(2, np.bool_)
        self.owners: Rows = np.full(spec.max_num_seqs, _NOBODY, np.intp)  # by row
        self._free_slots = [1]
        # By tenant: the counter that it left with, and the tokens of its last request.
        self._debts: dict[str, tuple[float, int]] = {}

    # ---- Keys ----

    def join(self, tenant: str) -> tuple[int, int]:
        """A slot for a key that had no request here, and the tokens of its last, if known."""
        if not self._free_slots:
            self._grow()
        slot = self._free_slots.pop()
        self.served[slot], last_tokens = self._debts.pop(tenant, (0.0, 0))
        return slot, last_tokens

    def leave(self, tenant: str, slot: int, last_tokens: int) -> None:
        """Its counter is kept, or sending one request at a time would cost a key nothing."""
        self._debts[tenant] = self.served.item(slot), last_tokens
        self.weights[slot] = self.costs[slot] = self.served[slot] = 0
        self._free_slots.append(slot)
        if len(self._free_slots) == len(self.weights) - 1:
            self._debts.clear()
        elif len(self._debts) > MAX_DEBTS:
            del self._debts[next(iter(self._debts))]

    def set_weight(self, slot: int, weight: float) -> None:
        self.weights[slot], self.costs[slot] = weight, 1 / weight

    def start_waiting(self, slot: int, last_tokens: int) -> bool:
        """Bring a key level with those that wait. Returns whether it is still in debt.

        It has no credit for what it did not ask for, and owes no more than its last request.
        """
        cost = self.costs.item(slot)
        level = self._level(slot) + cost  # so a key that already waits wins the tie
        debt = min(max(self.served.item(slot) - level, 0.0), last_tokens * cost)
        self.served[slot], self.waits[slot] = level + debt, True
        return debt > 0

    def forfeit(self, slot: int) -> None:
        """A key could not use its turn, and may not save it up."""
        self.served[slot] = max(self.served.item(slot), self._level(slot))

    def _level(self, slot: int) -> float:
        """The lowest counter of the other keys that wait, or with none the highest of all."""
        others = self.waits.copy()
        others[slot] = False
        if others.any():
            return float(self.served[others].min())
        others = self.weights > 0
        others[slot] = False
        return float(self.served[others].max(initial=0.0))

    def _grow(self) -> None:
        size = len(self.weights)
        self._free_slots += reversed(range(size, 2 * size))
        self.weights, self.costs, self.served, self.rows = (
            np.pad(each, (0, size)) for each in (self.weights, self.costs, self.served, self.rows)
        )
        self.waits = np.pad(self.waits, (0, size))

    # ---- Rows and tokens ----

    def occupy(self, row: int, slot: int) -> None:
        self.owners[row] = slot
        self.rows[slot] += 1

    def vacate(self, row: int) -> None:
        self.rows[self.owners[row]] -= 1
        self.owners[row] = _NOBODY

    def charge(self, slot: int, tokens: int) -> None:
        self.served[slot] += tokens * self.costs.item(slot)

    def by_key(self, rows: Rows, values: NDArray[np.int32] | None = None) -> ByKey:
        """The sum of a value over each key's rows among these, or else their number."""
        return np.bincount(self.owners[rows], values, len(self.weights)).astype(np.float64)

    def over_rows(self, values: NDArray[np.int32]) -> ByKey:
        """The sum over each key's rows of a value that every row has."""
        sums = np.bincount(self.owners, values, len(self.weights)).astype(np.float64, copy=False)
        sums[_NOBODY] = 0
        return sums

    def projected(self) -> ByKey:
        """The counters, with what each key's rows are about to add."""
        return self.served + LOOKAHEAD_STEPS * self.rows * self.costs

    def fractions(self, among: Mask | None = None) -> ByKey:
        """Each key's share of a whole that these keys divide, or else all."""
        weights = self.weights if among is None else self.weights * among
        fractions: ByKey = weights / weights.sum()
        return fractions

    def interleave(self, rows: Rows) -> Rows:
        """These rows, such that any first part of them is shared among the keys by weight."""
        rows = rows[self.owners[rows].argsort(kind="stable")]
        owners = self.owners[rows]
        places = np.arange(len(rows)) - owners.searchsorted(owners)
        return rows[(places * self.costs[owners]).argsort(kind="stable")]
