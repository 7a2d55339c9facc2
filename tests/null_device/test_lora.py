"""Adapters are paged in and served from graphs, with no wait, pageable copy or compile."""

import gc
from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from octavo_core.protocol.request import End
from tests.null_device.checks import NEVER_AFTER_START_UP, CheckedEngine, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import GREEDY, LLAMA, SAMPLING_OPTIONS, Model, config_of
from tests.support.driving import Driver, random_prompts
from tests.support.serving_adapters import hold, write_random_adapter

CUDA = torch.device("cuda")
SHAPE = LLAMA | {"num_hidden_layers": 2}


@pytest.fixture(params=[None, "int8"])
def engine(request, tmp_path):
    settings = {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 2, "max_num_seqs": 16}
    model = Model(SHAPE, settings=settings | {"quantization": request.param})
    engine = CheckedEngine(lambda: model.load(tmp_path))
    engine.adapters = engine.runner.adapters
    yield engine
    engine.runner.close()
    gc.collect()
    torch.cuda.empty_cache()


def test_more_adapters_than_slots(engine, tmp_path):
    folders = [
        write_random_adapter(engine.runner, tmp_path / str(rank), rank, modules=modules)
        for rank, modules in ((16, "model.layers."), (3, ""), (8, "lm_head"))
    ]
    with forbidding(NEVER_AFTER_START_UP, "reading adapters") as calls:
        digests = ["", *(hold(engine, folder) for folder in folders)]
    assert not calls[Kind.LAUNCH]

    driver = Driver(engine)
    answers = [
        driver.submit(prompt, replace(GREEDY, **SAMPLING_OPTIONS[i % 7]), adapter=digests[i % 4])
        for i, prompt in enumerate(random_prompts([9, 3000, 40, 300] * 3 + [17, 50], 100_000))
    ]
    driver.finish()
    assert {answer.end for answer in answers} == {End.LENGTH}
    assert driver.planner.adapters.loads >= 3
    decoding = [calls for plan, calls in engine.steps if len(plan.rows) and plan.counts.max() == 1]
    assert decoding
    for calls in decoding:
        assert calls[Kind.GRAPH_NODE]["_lora_expand"] == 2 * 4 + 2
        assert not calls[Kind.LAUNCH]["_lora_expand"]


@torch.inference_mode()
def test_the_start_up_checks_cases_launch(tmp_path):
    config = config_of(SHAPE, tmp_path)
    shapes = replace(shapes_of(config, Group.single(), torch.bfloat16, 16), lora_rank=64)
    for ops in find_backends(CUDA).by_speed[:-1]:  # PyTorch's reads its counts back
        with forbidding([Kind.VIOLATION], f"checking {ops.name}"):
            outcomes = list(check_kernel(Kernel.LORA, ops, shapes, CUDA))
        assert len(outcomes) == 12
        assert [(each.case, each.problem) for each in outcomes if each.problem] == []
    torch.cuda.empty_cache()
