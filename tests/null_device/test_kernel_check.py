"""The start-up check, and the backends that it steps down to, run on CUDA tensors.

Every error reads as zero here. So this shows that the check raises nothing, and not that it passes.
"""

from dataclasses import replace

import pytest
import torch

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from gpu_worker.selfcheck.steps import probe
from octavo.bench.presets import write_shape
from octavo_core.settings.worker import WorkerSettings
from tests.null_device.checks import CheckedEngine, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import MODELS, WORKLOADS

CUDA = torch.device("cuda")


@pytest.mark.parametrize("model", ["windowed", "moe"])
@torch.inference_mode()
def test_every_case_launches_on_every_backend(tmp_path, model):
    folder = write_shape(MODELS[model].shape, tmp_path)
    config = open_checkpoint(str(folder), WorkerSettings(load_format="dummy")).config
    shapes = shapes_of(config, Group.single(), torch.bfloat16, 16)
    for ops in find_backends(CUDA).by_speed:
        # PyTorch's attention reads its lengths back from the device, so it cannot run here.
        kernels = [k for k in Kernel if (ops.name, k) != ("PyTorch", Kernel.ATTENTION)]
        with forbidding([Kind.VIOLATION], f"checking {ops.name}"):
            outcomes = [each for k in kernels for each in check_kernel(k, ops, shapes, CUDA)]
        assert outcomes
        assert [(ops.name, each.case, each.problem) for each in outcomes if each.problem] == []


def test_a_checked_start_captures_its_graphs_and_steps(tmp_path, monkeypatch):
    def trusting_probe(runner):
        return replace(probe(runner), finite=True)  # "all are finite" reads as zero too

    monkeypatch.setattr("gpu_worker.startup.builder.probe", trusting_probe)
    strict = replace(MODELS["qwen0.6b"], settings={"kernel_check": "strict"})
    engine = CheckedEngine(lambda: strict.load(tmp_path))
    WORKLOADS["one stream"].run(engine)
    engine.runner.close()
    assert all(calls[Kind.GRAPH_NODE] for plan, calls in engine.steps if len(plan.rows))
