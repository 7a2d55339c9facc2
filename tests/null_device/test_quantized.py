"""Quantised models at published shapes with few layers: their steps and their memory."""

import pytest
import torch

from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.quantized_linear import SCRATCH_BYTES
from tests.null_device.device import Kind
from tests.null_device.scenarios import QUANTIZED, WORKLOADS
from tests.null_device.test_steps import launch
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
    ways = {"llama8b-fp8": {"_round_inputs"}, "gpt-oss-mxfp4": set()}.get(model, {"_widen"})
    assert launched & {"_round_inputs", "_widen"} == ways
