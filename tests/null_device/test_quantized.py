"""Quantised models at published shapes with few layers: their steps and their memory."""

import gc

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.quantized_linear import SCRATCH_BYTES
from gpu_worker.selfcheck.faults import FaultNote
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.startup.parts import RunnerParts
from octavo.bench.presets import QUANTIZED_SHAPES, write_shape
from octavo_core.settings.worker import WorkerSettings
from tests.null_device.checks import launch
from tests.null_device.device import Kind
from tests.null_device.scenarios import QUANTIZED, WORKLOADS
from tests.support.forms import matrix_of


def test_layers_hold_their_packed_weights_and_share_one_scratch():
    ops, before = TritonOps(132, capability=90), torch.cuda.memory_allocated()
    layers = [
        ops.prepare_quantized_linear(
            [matrix_of("W4A16", 4096, 14_336, device="cuda")], torch.bfloat16, None, False
        )
        for _ in range(3)
    ]
    held = torch.cuda.memory_allocated() - before - SCRATCH_BYTES
    assert 1 <= held / (len(layers) * 4096 * 14_336 * (4 + 16 / 128) / 8) < 1.05


@pytest.mark.parametrize("name", QUANTIZED_SHAPES)
def test_loading_strands_little_memory_between_the_weights(name, tmp_path):
    def stranded():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    settings = WorkerSettings(device="cuda", load_format="dummy", kernel_check="off")
    place, before = (Group.single(), torch.device("cuda", 0)), stranded()
    folder = str(write_shape(QUANTIZED_SHAPES[name], tmp_path))
    step_down = StepDown(settings, *place, FaultNote(folder, place[1]))
    parts = RunnerParts(folder, settings, *place, step_down)
    assert stranded() - before < 64 * 2**20
    del parts


@pytest.fixture(scope="module", params=QUANTIZED)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def shapes(model):
    return QUANTIZED[model]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_steps_have_no_fault_and_no_more_operations(check_workload, workload):
    check_workload(workload)


def test_large_steps_stay_within_the_cards_share(engine):
    WORKLOADS["prefill"].run(engine)
    _, total = torch.cuda.mem_get_info()
    assert 0.8 < torch.cuda.memory_reserved() / total < 0.91


@pytest.mark.parametrize("rows", [1, 37, 256])
def test_a_decode_step_is_one_graph_and_at_most_three_other_calls(engine, rows):
    replays, others, _ = launch(engine, rows)
    assert replays == 1 and others <= 3


def test_a_prompt_is_rounded_for_fp8_by_output_and_otherwise_widened(engine, model):
    engine.steps.clear()
    WORKLOADS["prefill"].run(engine)
    launched = {name for _, calls in engine.steps for name in calls[Kind.LAUNCH]}
    ways = {"llama8b-fp8": {"_round_inputs"}, "gpt-oss-mxfp4": set()}.get(model, {"_dequantize"})
    assert launched & {"_round_inputs", "_dequantize"} == ways
