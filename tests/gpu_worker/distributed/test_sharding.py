import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.checkpoint.config import ModelConfig
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.distributed.sharding import check_layout, share, share_heads
from octavo_core.errors import StartupError

RAW = {
    "vocab_size": 100,
    "hidden_size": 72,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_local_experts": 4,
}
DENSE, SPARSE = (FAMILIES[name](RAW | {"model_type": name}) for name in ("llama", "mixtral"))
FOREIGN = ModelConfig(
    model_type="gpt2",
    vocab_size=100,
    max_context=64,
    dtype="float32",
    heads=2,
    kv_heads=2,
    head_dim=8,
)


@given(st.integers(0, 200), st.integers(1, 20))
def test_shares_cover_everything_once_and_differ_by_at_most_one(total, parts):
    shares = [share(total, parts, index) for index in range(parts)]
    assert [item for run in shares for item in run] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_every_query_head_is_on_one_rank_beside_its_kv_head():
    for kv_heads in range(1, 9):
        for readers in range(1, 9):
            heads = kv_heads * readers
            for ranks in range(1, heads + 1):
                shares = [share_heads(heads, kv_heads, ranks, rank) for rank in range(ranks)]
                assert [head for mine in shares for head in mine.query] == list(range(heads))
                assert sum(len(mine.kv) for mine in shares) == max(ranks, kv_heads)
                for mine in shares:
                    # The attention kernel pairs heads by position alone.
                    each = len(mine.query) // len(mine.kv)
                    assert each > 0
                    paired = [mine.kv[i // each] for i in range(len(mine.query))]
                    assert paired == [head // readers for head in mine.query]


@pytest.mark.parametrize(
    ("config", "layout", "sentence"),
    [
        (DENSE, (10, 1, False), "9 attention heads, so --tensor-parallel-size can be 1 to 9"),
        (DENSE, (1, 4, False), "3 layers, so --pipeline-parallel-size can be 1 to 3"),
        (DENSE, (2, 1, True), "llama has no experts"),
        (SPARSE, (5, 1, True), "4 experts, so --tensor-parallel-size can be 1 to 4"),
        (DENSE, (1, 1, False, 2), "llama has no experts for attention ranks"),
        (SPARSE, (1, 1, False, 5), "4 experts, too few for the 5 ranks"),
        (SPARSE, (2, 1, True, 3), "4 experts, too few for the 6 ranks"),
        (FOREIGN, (1, 1, False, 2), "gpt2 runs through transformers' code"),
        (FOREIGN, (2, 1, False), "gpt2 runs through transformers' code"),
        (FOREIGN, (1, 2, False), "gpt2 runs through transformers' code"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_sizes_that_work(config, layout, sentence):
    with pytest.raises(StartupError, match=sentence):
        check_layout(config, *layout)
