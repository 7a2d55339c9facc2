"""What changes for a running request in every step, as arrays by row.

A step reads and writes these for all of its requests at once. A request's own objects are touched
only when something happens to it: it needs a block, fills one, or ends.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.request import Ints

Rows = NDArray[np.intp]  # numpy would convert any other type each time that it indexes
Mask = NDArray[np.bool_]

_VACANT = np.iinfo(np.int64).max


class RowTable:
    def __init__(self, num_rows: int, vocab_size: int, most_buffered: int) -> None:
        self.request_ids = np.zeros(num_rows, np.int64)
        # The number of the plan that admitted the row's request. Earlier plans meant another.
        self.admitted_in = np.full(num_rows, _VACANT)
        # Tokens with KV once every plan in flight has run. An upper bound: drafts may be rejected.
        self.scheduled = np.zeros(num_rows, np.int32)
        self.most_scheduled = np.zeros(num_rows, np.int32)  # the last token never needs KV
        self.slots = np.zeros(num_rows, np.int32)
        self.num_output = np.zeros(num_rows, np.int32)  # confirmed tokens, buffered ones included
        self.most_output = np.zeros(num_rows, np.int32)
        # Output waits in a buffer until there is this much in all, which fills a block.
        self._flush_at = np.zeros(num_rows, np.int32)
        self._buffer = np.zeros(num_rows * most_buffered, np.int32)
        self._width = most_buffered
        self._origins = np.zeros(num_rows, np.intp)  # where output token 0 would lie in the buffer
        self._stoppers = np.zeros(vocab_size, np.int32)  # by token id: the requests that it ends

    def occupy(self, row: int, request_id: int, plan_number: int, stops: Collection[int]) -> None:
        self.request_ids[row] = request_id
        self.admitted_in[row] = plan_number
        self._stoppers[self._known(stops)] += 1

    def vacate(self, row: int, stops: Collection[int]) -> None:
        self.admitted_in[row] = _VACANT
        self._stoppers[self._known(stops)] -= 1

    def may_stop(self, token_ids: Ints) -> Ints:
        """Not zero for each token that is a stop id of some running request."""
        return self._stoppers.take(token_ids)

    def buffer(self, rows: Rows, offsets: Ints, counts: Ints, token_ids: Ints) -> list[int]:
        """Add output, entry after entry. Returns the rows that must now be flushed."""
        places = self._origins[rows] + offsets
        if len(rows) == 1:
            self._buffer[places[0] : places[0] + len(token_ids)] = token_ids
        elif len(token_ids) == len(rows):
            self._buffer[places] = token_ids
        else:
            places += counts - counts.cumsum()
            self._buffer[places.repeat(counts) + np.arange(len(token_ids))] = token_ids
        self.num_output[rows] = ends = offsets + counts
        due: list[int] = rows[ends >= self._flush_at[rows]].tolist()
        return due

    def buffered(self, row: int) -> list[int]:
        end = self._origins.item(row) + self.num_output.item(row)
        tokens: list[int] = self._buffer[row * self._width : end].tolist()
        return tokens

    def clear_buffer(self, row: int, num_output: int, room: int) -> None:
        """The request has `num_output` tokens of its own, and wants the next `room` together."""
        self._origins[row] = row * self._width - num_output
        self.num_output[row] = num_output
        self._flush_at[row] = num_output + room

    def _known(self, token_ids: Collection[int]) -> list[int]:
        """A model's files may name an EOS that it cannot sample."""
        return [token for token in token_ids if 0 <= token < len(self._stoppers)]
