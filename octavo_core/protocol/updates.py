"""The updates of many requests as columns, so that a step costs no Python object for each one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.request import Ints, Update

Longs = NDArray[np.int64]

# A router's ids for its requests lie below this. The scheduler uses the bits above for the router.
REQUEST_ID_LIMIT = 1 << 48


@dataclass(slots=True, kw_only=True, eq=False)
class UpdateBatch:
    """One entry for each `Update`. A request may have several, which come in order."""

    request_ids: Longs
    offsets: Ints
    counts: Ints  # of tokens
    drafted: Ints
    token_ids: Ints  # entry after entry
    # By entry, the whole `Update` of each that has more to say than these columns can.
    details: Mapping[int, Update] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.request_ids)

    def __iter__(self) -> Iterator[Update]:
        tokens, stop = self.token_ids.tolist(), 0
        columns = (self.request_ids, self.offsets, self.counts, self.drafted)
        entries = zip(*(column.tolist() for column in columns), strict=True)
        for entry, (request_id, offset, count, drafted) in enumerate(entries):
            stop += count
            yield self.details.get(entry) or Update(
                request_id, offset, tokens[stop - count : stop], drafted=drafted
            )

    def select(self, chosen: NDArray[np.bool_]) -> "UpdateBatch":
        """The entries for which `chosen` is true."""
        places = chosen.cumsum() - 1
        return UpdateBatch(
            request_ids=self.request_ids[chosen],
            offsets=self.offsets[chosen],
            counts=self.counts[chosen],
            drafted=self.drafted[chosen],
            token_ids=self.token_ids[chosen.repeat(self.counts)],
            details={int(places[e]): update for e, update in self.details.items() if chosen[e]},
        )

    @staticmethod
    def of(updates: Sequence[Update]) -> "UpdateBatch":
        return UpdateBatch(
            request_ids=np.array([update.request_id for update in updates], np.int64),
            offsets=np.array([update.offset for update in updates], np.int32),
            counts=np.array([len(update.token_ids) for update in updates], np.int32),
            drafted=np.array([update.drafted for update in updates], np.int32),
            token_ids=np.array([t for update in updates for t in update.token_ids], np.int32),
            details={
                entry: update
                for entry, update in enumerate(updates)
                if update.pooled is not None  # an array cannot be compared as a whole
                or update.cached_tokens is not None  # quicker than the comparison
                or update
                != Update(
                    update.request_id, update.offset, update.token_ids, drafted=update.drafted
                )
            },
        )

    @staticmethod
    def join(batches: Sequence["UpdateBatch"]) -> "UpdateBatch":
        if len(batches) <= 1:
            return batches[0] if batches else NO_UPDATES
        starts = accumulate(map(len, batches), initial=0)
        return UpdateBatch(
            request_ids=np.concatenate([batch.request_ids for batch in batches]),
            offsets=np.concatenate([batch.offsets for batch in batches]),
            counts=np.concatenate([batch.counts for batch in batches]),
            drafted=np.concatenate([batch.drafted for batch in batches]),
            token_ids=np.concatenate([batch.token_ids for batch in batches]),
            details={
                start + entry: update
                for batch, start in zip(batches, starts, strict=False)
                for entry, update in batch.details.items()
            },
        )


NO_UPDATES = UpdateBatch.of([])


class UpdateLog:
    """Gathers updates in order, whether they come singly or as columns."""

    def __init__(self) -> None:
        self._batches: list[UpdateBatch] = []
        self._singles: list[Update] = []  # since the last batch

    def add(self, update: Update) -> None:
        self._singles.append(update)

    def extend(self, batch: UpdateBatch) -> None:
        self._batch_singles()
        self._batches.append(batch)

    def take(self) -> UpdateBatch:
        self._batch_singles()
        batches, self._batches = self._batches, []
        return UpdateBatch.join(batches)

    def _batch_singles(self) -> None:
        if self._singles:
            self._batches.append(UpdateBatch.of(self._singles))
            self._singles = []
