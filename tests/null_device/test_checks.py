"""Each check catches its fault, planted in the real worker."""

import pytest
import torch

from gpu_worker.kernels.gpu import activations
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.platform import copies
from tests.null_device.checks import CheckedEngine, DeviceFault, check_operations
from tests.null_device.scenarios import QWEN, WORKLOADS, Model

SMALL = Model(
    QWEN | {"num_hidden_layers": 2}, settings={"num_gpu_blocks_override": 4096, "max_num_seqs": 4}
)
ONE_STREAM = WORKLOADS["one stream"]


@pytest.fixture
def start(tmp_path):
    engines = []

    def start():
        engines.append(CheckedEngine(lambda: SMALL.load(tmp_path)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.runner.close()


@pytest.fixture
def plant(monkeypatch):
    """From now on, a function first calls `fault` with a tensor on the device.

    `apply_writes` runs inside the graphs, and `to_host` after them.
    """
    faults = {}

    def watch(owner, name, wrap=lambda function: function):
        function = getattr(owner, name)

        def faulty(tensor, *arguments):
            faults.get(name, id)(tensor.new_empty(1, 64, dtype=torch.float32))
            return function(tensor, *arguments)

        monkeypatch.setattr(owner, name, wrap(faulty))

    watch(TritonOps, "apply_writes", staticmethod)
    watch(copies, "to_host")
    return faults.__setitem__


def read_a_value(tensor):
    tensor[0, 0].item()


def upload_a_list(tensor):
    tensor[0, :2].copy_(torch.tensor([1, 2], dtype=tensor.dtype), non_blocking=True)


def use_the_default_stream(tensor):
    with torch.cuda.stream(torch.cuda.default_stream()):
        tensor.neg_()


def wait_for_an_event(_):
    torch.cuda.current_stream().record_event().synchronize()


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (read_a_value, "cudaStreamSynchronize during a capture"),
        (use_the_default_stream, "on another stream during a capture"),
    ],
)
def test_a_capture_violation_is_caught(plant, start, fault, report):
    plant("apply_writes", fault)
    with pytest.raises(DeviceFault, match=f"at start-up: violation: .*{report}"):
        start()


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (read_a_value, "sync: cudaStreamSynchronize"),
        (wait_for_an_event, "event wait: cudaEventSynchronize"),
        (upload_a_list, "pageable copy: copy to the device"),
    ],
)
def test_waiting_for_the_device_in_a_step_is_caught(plant, start, fault, report):
    engine = start()
    plant("to_host", fault)
    with pytest.raises(DeviceFault, match=f"launching a step: {report}$"):
        ONE_STREAM.run(engine)


def test_a_kernel_compiled_after_start_up_is_caught(plant, start):
    engine = start()
    # The model is in bfloat16, so start-up had no use for this variant.
    plant("to_host", lambda tensor: activations.soft_cap(tensor.half(), 30))
    with pytest.raises(DeviceFault, match=r"launching a step: compile: _soft_cap$"):
        ONE_STREAM.run(engine)


@pytest.mark.parametrize("operation", ["apply_writes", "to_host"])
def test_one_more_operation_is_caught_in_a_graph_and_outside(plant, start, operation):
    def measure():
        ONE_STREAM.run(engine := start())
        return engine.take_operations()

    recorded = measure()
    check_operations(measure(), recorded)
    plant(operation, torch.neg)
    with pytest.raises(DeviceFault, match=r"more operations: .*a decode step"):
        check_operations(measure(), recorded)


def test_triton_refuses_a_tensor_on_the_host():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        activations.soft_cap(torch.ones(1, 64, dtype=torch.bfloat16), 30)
