"""Drafting with heads, at published shapes with few layers."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.runner.dummy_plan import dummy_plan
from octavo_core.protocol.request import Sampling
from tests.null_device.checks import NEVER_AFTER_START_UP, REPLAY, forbidding, launch
from tests.null_device.device import Kind
from tests.null_device.scenarios import QWEN, WORKLOADS, Model
from tests.support.published import eagle3, qwen_hybrid

QWEN3_8B = QWEN | {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
_HYBRID = qwen_hybrid.CONFIGS["Qwen/Qwen3.5-35B-A3B"]
_FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
MODELS = {
    "eagle3": Model(
        QWEN3_8B | {"num_hidden_layers": 7}, eagle3.CONFIGS["RedHatAI/Qwen3-8B-speculator.eagle3"]
    ),
    "mtp": Model(
        _HYBRID | {"text_config": _HYBRID["text_config"] | _FOUR_LAYERS},
        settings={"spec_method": "mtp"},
    ),
}
MODELS = {
    name: replace(model, settings=model.settings | {"spec_tokens": 3})
    for name, model in MODELS.items()
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def shapes(model):
    return MODELS[model]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_steps_have_no_fault_and_no_more_operations(check_workload, workload):
    check_workload(workload)


def test_the_heads_memory_is_within_the_cards_share(engine):
    WORKLOADS["prefill"].run(engine)
    _, total = torch.cuda.mem_get_info()
    assert 0.8 < torch.cuda.memory_reserved() / total < 0.91


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_step_is_a_graph_of_the_models_one_that_follows_it_and_one_for_each_draft(engine, drafts):
    replays, others, _ = launch(engine, 5, drafts=drafts)
    assert replays == 2 + drafts and others <= 8


def test_a_grammar_compiles_nothing(engine):
    sampling = Sampling(max_tokens=9, grammar='start: "a"')
    with forbidding(NEVER_AFTER_START_UP, "a masked step") as calls:
        engine.runner.launch(dummy_plan(engine.spec, sampling, [3] * 5, [1] * 5)).result()
    assert calls[Kind.LAUNCH].pop(REPLAY) == 2
