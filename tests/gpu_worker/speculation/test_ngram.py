import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.step import MAX_MATCH, SHORTEST_MATCH
from gpu_worker.speculation.ngram import NgramDrafter
from tests.support.driving import request_table


def look_up(tokens, wanted):
    """The same search, written the slow and obvious way."""
    for length in range(MAX_MATCH, SHORTEST_MATCH - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                count = wanted if length == MAX_MATCH else min(wanted, length - 1)
                return (tokens[end:] * count)[:count]
    return []


requests = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 9))


@pytest.fixture(scope="module", params=["native", "torch"])
def table(request):
    ops = NativeOps.build(threads=1) if request.param == "native" else TorchOps()
    return request_table(4, 70, 4, ops)


@given(batch=st.lists(requests, min_size=1, max_size=4))
@example(batch=[([0], 3), ([1] * 7, 9), ([0, 1, 2, 0, 0, 1, 1, 2, 2] * 2, 4)])
def test_it_copies_what_followed_the_longest_and_nearest_match(table, batch):
    table.tokens.fill_(1)  # what an earlier request left behind
    for row, (tokens, _) in enumerate(batch):
        table.tokens[row, : len(tokens)] = torch.tensor(tokens)
        table.computed[row] = len(tokens) - 1
    wanted = np.array([count for _, count in batch], np.int32)
    NgramDrafter(table).propose(np.arange(len(batch), dtype=np.int32), wanted)
    for row, (tokens, count) in enumerate(batch):
        found = table.tokens[row, len(tokens) :][: table.drafted[row]]
        assert found.tolist() == look_up(tokens, count)
