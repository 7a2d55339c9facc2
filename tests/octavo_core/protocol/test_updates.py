from itertools import compress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.protocol.request import End, Update
from octavo_core.protocol.updates import UpdateBatch

UPDATES = st.builds(
    Update,
    request_id=st.integers(0, 9),
    offset=st.integers(0, 9),
    token_ids=st.lists(st.integers(0, 99), max_size=3),
    drafted=st.integers(0, 2),
    end=st.sampled_from([None, End.STOP]),
)


@given(st.lists(st.lists(UPDATES, max_size=3), max_size=3))
def test_joined_batches_hold_the_same_updates_in_order(parts):
    joined = UpdateBatch.join([UpdateBatch.of(part) for part in parts])
    assert list(joined) == [update for part in parts for update in part]
    assert list(joined.details.values()) == [update for update in joined if update.end]


@given(st.lists(st.tuples(UPDATES, st.booleans()), min_size=1, max_size=6))
def test_a_selection_keeps_each_entrys_tokens_and_details(pairs):
    updates, chosen = zip(*pairs, strict=True)
    assert list(UpdateBatch.of(updates).select(np.array(chosen))) == [*compress(updates, chosen)]
