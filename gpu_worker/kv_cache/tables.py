"""The kernels' block tables, for a model whose layers fill no block evenly.

Five layers of one size and many of twice that size have no block in common but one of ten small
layers. So such a model's blocks hold twice the tokens that the kernels' do, and each half is
addressed by itself. Either a pool block holds both halves for the layers of a table, or two cache
groups take turns in one table:

    column c of group 0, block b       ->  table 0: column 2c is 2b, and column 2c + 1 is 2b + 1
    column c of groups 1 and 2, x, y   ->  table 1: column 2c is x, and column 2c + 1 is y
"""

from collections.abc import Sequence

import numpy as np

from octavo_core.protocol.request import Ints

SPAN = 2  # the kernels' blocks in one of the scheduler's


class SplitTables:
    def __init__(self, pieces: Sequence[int]) -> None:
        """`pieces` says for each table how many of its blocks a pool block holds: 1 or `SPAN`."""
        self.count = len(pieces)
        by_group = [
            (table, first, each)
            for table, each in enumerate(pieces)
            for first in range(0, SPAN, each)
        ]
        self._by_group = np.array(by_group, np.int32)

    def translate(
        self, groups: Ints, rows: Ints, columns: Ints, ids: Ints
    ) -> tuple[Ints, Ints, Ints, Ints]:
        """A plan's new blocks, as the same four arrays over the kernels' tables."""
        tables, firsts, pieces = self._by_group[groups].T
        at, piece = (np.arange(SPAN) < pieces[:, None]).nonzero()
        columns, ids = (columns * SPAN + firsts)[at] + piece, (ids * pieces)[at] + piece
        return tables[at], rows[at], columns.astype(np.int32), ids.astype(np.int32)
