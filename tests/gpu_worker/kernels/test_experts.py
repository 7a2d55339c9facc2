import sys
from unittest import mock

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.moe import Clamp, ExpertOptions, RoutingSpec
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.logits import load, paged_logits, random_texts
from tests.support.routers import ROUTERS, assert_routes_match, routing_inputs


def layer(backend, experts, dtype=torch.float32, hidden=72, width=40):
    gate_up = backend.random(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
    return gate_up, backend.random(experts, hidden, width, dtype=dtype, scale=width**-0.5)


def routed(backend, tokens, experts, top_k, dtype=torch.float32, hidden=72):
    weights, ids = backend.random(tokens, experts).softmax(-1).topk(top_k)
    return backend.random(tokens, hidden, dtype=dtype), ids, weights


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (13, 5, 3), (7, 3, 1), (150, 3, 2)]
)
def test_matches_the_reference(backend, dtype, tokens, experts, top_k):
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


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize(("tokens", "tile_pairs"), [(64, 16), (65, 128)])
def test_pairs_of_other_ranks_do_not_widen_the_tiles(backend, tokens, tile_pairs):
    """Two of eight experts are here, and 64 tokens are 16 pairs for each."""
    weights, inputs = layer(backend, 2), routed(backend, tokens, 8, 2)
    experts = backend.ops.prepare_experts(*weights, 4, ExpertOptions(among=8))
    module = sys.modules[type(experts).__module__]
    with mock.patch.object(module, "_launch_multiply", wraps=module._launch_multiply) as launch:
        backend.assert_close(experts(*inputs), reference.experts(*inputs, *weights, 4))
    assert launch.call_args.args[5].pairs == tile_pairs


@pytest.mark.parametrize("elsewhere", [-1, 3])
def test_a_rank_that_no_token_chose_gives_zeros(backend, elsewhere):
    x, ids, weights = routed(backend, 5, 3, 2)
    out = backend.ops.prepare_experts(*layer(backend, 3))(x, ids.int().fill_(elsewhere), weights)
    assert torch.equal(out, torch.zeros_like(x))


@pytest.mark.parametrize("tokens", [5, 150])
@pytest.mark.parametrize("activation", ["gelu_tanh", Clamp(1.702, 0.7)], ids=str)
def test_biases_and_other_activations_match_the_reference(backend, dtype, activation, tokens):
    weights, inputs = layer(backend, 2, dtype), routed(backend, tokens, 3, 2, dtype)
    biases = [backend.random(2, each.shape[1], dtype=dtype) for each in weights]
    # Only one of the ranks that slice an expert is given its last bias.
    options = ExpertOptions(
        activation=activation, gate_up_bias=biases[0], down_bias=biases[1] if tokens > 5 else None
    )
    out = backend.ops.prepare_experts(*weights, 1, options)(*inputs)
    backend.assert_close(out, reference.experts(*inputs, *weights, 1, options))


@pytest.mark.parametrize("row", [0, 40], ids=["gate", "up"])
def test_the_clamp_does_not_hide_a_broken_weight(backend, row):
    gate_up, down = layer(backend, 1)
    gate_up[0, row, 0] = torch.nan
    experts = backend.ops.prepare_experts(gate_up, down, 0, ExpertOptions(activation=Clamp(1.7, 7)))
    assert experts(*routed(backend, 2, 1, 1)).isnan().all()


@pytest.mark.parametrize("router", ROUTERS)
def test_routing_matches_the_reference(backend, router):
    logits, spec = routing_inputs(router, 3, torch.float16, backend.device)
    assert_routes_match(backend.ops.route(logits, spec), reference.route(logits, spec))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("router", ["Qwen2 MoE", "odd groups"])
def test_any_logits_give_distinct_real_experts(backend, router):
    """The rows that pad a graph hold whatever was there."""
    logits, spec = routing_inputs(router, 5, torch.float32, backend.device)
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf, 0]):
        logits[row] = value
    logits[4, 1] = torch.nan
    for ids in backend.ops.route(logits, spec)[0].tolist():
        assert len(set(ids) & set(range(logits.shape[1]))) == spec.top_k


def test_more_choices_than_the_open_groups_hold_are_refused(backend):
    with pytest.raises(ValueError, match="5 of 8 experts, from 2 of 4 groups"):
        backend.ops.route(backend.random(1, 8), RoutingSpec(top_k=5, groups=4, top_groups=2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe", "qwen2_moe"])
@torch.inference_mode()
def test_a_model_on_tritons_kernels_matches_transformers(backend, family, tmp_path):
    folder = write_checkpoint(tmp_path, family, num_hidden_layers=2)
    [text] = texts = random_texts([10])
    [ours] = paged_logits([load(folder, ops=backend.ops)], texts)
    expected = reference_model(folder)(torch.tensor([text])).logits[0]
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)
