"""A float8 cache at real shapes: its steps take no more operations than those of a 16-bit one."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.case import Inputs
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from gpu_worker.selfcheck.trials import trials
from tests.null_device.checks import forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import MODELS, config_of

CUDA, E4M3 = torch.device("cuda"), torch.float8_e4m3fn
KERNELS = (Kernel.ATTENTION, Kernel.LATENT_ATTENTION)


@pytest.fixture(scope="module", params=["gemma-e2b", "deepseek"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def shapes(model):
    return replace(MODELS[model], settings={"kv_cache_dtype": "fp8"})


@torch.inference_mode()
def test_the_start_up_check_and_the_timings_launch(tmp_path, model):
    config = config_of(MODELS[model].shape, tmp_path)
    sizes = shapes_of(config, Group.single(), torch.bfloat16, 16, kv_dtype=E4M3)
    fastest, unpipelined, _ = find_backends(CUDA).by_speed
    with forbidding([Kind.VIOLATION], "checking a float8 cache"):
        for ops in (fastest, unpipelined):
            outcomes = [each for k in KERNELS for each in check_kernel(k, ops, sizes, CUDA)]
            assert {each.problem for each in outcomes} == {None}
        for kernel, choice, cases, _ in trials(fastest, Inputs(sizes, CUDA, thorough=False)):
            if kernel in KERNELS and "CUDNN" not in str(choice.candidates):
                fastest.choices[choice] = choice.candidates[-1]
                cases()[0].run()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("workload", ["one stream", "short prompts among streams", "prefill"])
def test_steps_have_no_fault_and_no_more_operations(engine, check_workload, workload):
    assert {cache.keys.dtype for cache in engine.runner.model_forward.pool.caches} == {E4M3}
    check_workload(workload)
