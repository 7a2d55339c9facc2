import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.speculation.drafter import NO_DRAFT
from gpu_worker.speculation.ngram import LONGEST_MATCH, SHORTEST_MATCH, NgramDrafter


def look_up(tokens, wanted):
    """The same search, written the slow and obvious way."""
    for length in range(LONGEST_MATCH, SHORTEST_MATCH - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                count = wanted if length == LONGEST_MATCH else min(wanted, length - 1)
                return (tokens[end:] * count)[:count]
    return []


requests = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 9))


@given(st.lists(requests, min_size=1, max_size=4))
@example([([0], 3), ([1] * 7, 9), ([0, 1, 2, 0, 0, 1, 1, 2, 2] * 2, 4)])
def test_it_copies_what_followed_the_longest_and_nearest_match(batch):
    request_table = RequestTable(4, 64, 4, torch.device("cpu"))
    request_table.tokens.fill_(1)  # what an earlier request left behind
    for row, (tokens, _) in enumerate(batch):
        request_table.tokens[row, : len(tokens)] = torch.tensor(tokens)
        request_table.computed[row] = len(tokens) - 1
        request_table.max_computed[row] = len(tokens) + 2
    wanted = np.array([count for _, count in batch], np.int32)
    drafts = NgramDrafter(request_table).propose(np.arange(len(batch)), wanted)
    for (tokens, count), found in zip(batch, drafts.tolist(), strict=True):
        expected = look_up(tokens, count)
        assert found == expected + [NO_DRAFT] * (wanted.max() - len(expected))
