import pytest
import torch

from gpu_worker.kernels import reference


def layer(backend, experts, dtype=torch.float32, hidden=72, width=40):
    gate_up = backend.random(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
    return gate_up, backend.random(experts, hidden, width, dtype=dtype, scale=width**-0.5)


def routed(backend, tokens, experts, top_k, dtype=torch.float32, hidden=72):
    weights, ids = backend.random(tokens, experts).softmax(-1).topk(top_k)
    return backend.random(tokens, hidden, dtype=dtype), ids, weights


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (13, 5, 3), (7, 3, 1), (150, 3, 2)]
)
def test_matches_twin(backend, dtype, tokens, experts, top_k):
    weights, inputs = layer(backend, experts, dtype), routed(backend, tokens, experts, top_k, dtype)
    out = backend.ops.prepare_experts(*weights)(*inputs)
    backend.assert_close(out, reference.experts(*inputs, *weights))


def test_every_token_on_one_expert_and_the_others_unread(backend):
    gate_up, down = layer(backend, 4)
    x, ids, weights = routed(backend, 1100, 4, 1)
    ids.fill_(2)
    expected = reference.experts(x, ids, weights, gate_up, down)
    gate_up[[0, 1, 3]] = torch.nan
    backend.assert_close(backend.ops.prepare_experts(gate_up, down)(x, ids, weights), expected)


def test_the_shares_of_all_ranks_add_up_to_the_layer(backend):
    (gate_up, down), inputs = layer(backend, 7), routed(backend, 9, 7, 3)
    shares = [
        backend.ops.prepare_experts(gate_up[first:end], down[first:end], first)(*inputs)
        for first, end in [(0, 3), (3, 4), (4, 7)]
    ]
    backend.assert_close(sum(shares), reference.experts(*inputs, gate_up, down))


@pytest.mark.parametrize("elsewhere", [-1, 3])
def test_a_rank_that_no_token_chose_gives_zeros(backend, elsewhere):
    x, ids, weights = routed(backend, 5, 3, 2)
    out = backend.ops.prepare_experts(*layer(backend, 3))(x, ids.int().fill_(elsewhere), weights)
    assert torch.equal(out, torch.zeros_like(x))
