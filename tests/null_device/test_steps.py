"""Start-up, graph capture and steps at real shapes. `CheckedEngine` fails on any fault in them."""

import pytest
import torch

from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.protocol.request import Sampling
from tests.null_device.checks import NEVER_AFTER_START_UP, REPLAY, forbidding, launch
from tests.null_device.device import Kind
from tests.null_device.scenarios import MODELS, SAMPLING_OPTIONS, WORKLOADS

MAX_OPERATIONS = 210  # at the shapes of Qwen3-0.6B


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def shapes(model):
    return MODELS[model]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_steps_have_no_fault_and_no_more_operations(check_workload, workload):
    check_workload(workload)


def test_the_pool_the_graphs_and_large_steps_fill_about_the_cards_share(engine):
    """The default is 0.9. The pool also leaves room for costlier steps than these."""
    assert engine.start_up[Kind.CAPTURE]
    WORKLOADS["sampling options"].run(engine)
    WORKLOADS["prefill"].run(engine)
    _, total = torch.cuda.mem_get_info()
    assert 0.8 < torch.cuda.memory_reserved() / total < 0.91


@pytest.mark.parametrize("rows", [1, 37, 256])
def test_a_decode_step_is_one_graph_and_at_most_three_other_calls(engine, rows):
    for options in SAMPLING_OPTIONS:
        replays, others, _ = launch(engine, rows, options)
        assert replays == 1 and others <= 3, options


def test_each_later_step_of_a_plan_is_its_graph_alone(engine):
    _, others, nodes = launch(engine, 5)
    assert launch(engine, 5, steps=9) == (9, others, 9 * nodes)


def test_a_grammar_adds_no_forward_pass_and_compiles_nothing(engine):
    """The models have no tokenizer, so every mask is empty, but it takes the same way."""
    plan = dummy_plan(engine.spec, Sampling(max_tokens=9, grammar='start: "a"'), [3] * 5, [1] * 5)
    with forbidding(NEVER_AFTER_START_UP, "a masked step") as calls:
        engine.runner.launch(plan).result()
    assert calls[Kind.LAUNCH].pop(REPLAY) == 1
    assert calls[Kind.LAUNCH].total() <= 16


def test_drafts_add_only_the_draft_models_own_graphs(engine, model):
    if not engine.spec.spec_tokens:
        pytest.skip("nothing drafts")
    replays, others, _ = launch(engine, 5, drafts=7)
    assert (replays, others) == ((1 + 7, 4) if MODELS[model].draft_shape else (1, 2))


def test_a_step_of_one_stream_has_few_operations(engine, model):
    if model != "qwen0.6b":
        pytest.skip("the bound is for one model")
    assert sum(launch(engine, 1)) <= MAX_OPERATIONS
