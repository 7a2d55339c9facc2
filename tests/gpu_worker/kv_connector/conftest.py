import pytest

from tests.support.kv_ranks import Rank


@pytest.fixture
def make_rank():
    ranks = []
    yield lambda *args, **options: ranks.append(Rank(*args, **options)) or ranks[-1]
    for rank in ranks:
        rank.close()
