"""The start-up check of quantised products passes right kernels, and catches planted faults."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from tests.support.backends import fastest_ops
from tests.support.checkpoints import write_checkpoint
from tests.support.forms import FORMS
from tests.support.logits import CPU
from tests.support.marks import each_device
from tests.support.opening import opened

KERNELS = Kernel.QUANTIZED_LINEAR, Kernel.QUANTIZED_EXPERTS


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("moe"), "gpt_oss")
    return opened(folder).config


@torch.inference_mode()
def problems(config, kernel, ops, forms, dtype=torch.float32, device=CPU):
    shapes = replace(shapes_of(config, Group(), dtype, 16), forms=forms, table_forms=forms)
    outcomes = list(check_kernel(kernel, ops, shapes, device))
    assert outcomes
    return [each for each in outcomes if each.problem]


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_every_backend_passes_in_every_form(config, kernel, dtype, device):
    device = torch.device(device)
    for ops in find_backends(device).by_speed:
        assert problems(config, kernel, ops, tuple(FORMS.values()), dtype, device) == []


FAULTS = {
    "zero points ignored": lambda m: replace(m, zeros=torch.full_like(m.zeros, 8)),
    "the first scale for all": lambda m: replace(m, scales=m.scales[:, :1].expand_as(m.scales)),
    "nibbles swapped": lambda m: replace(m, codes=m.codes.roll(1, 1)),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("method", ["linear", "table", "experts"])
def test_a_planted_fault_is_caught(config, monkeypatch, method, fault):
    ops, name = fastest_ops(CPU), f"prepare_quantized_{method}"
    right = getattr(ops, name)
    spoil = {
        "linear": lambda parts: [fault(parts[0]), *parts[1:]],
        "table": fault,
        "experts": lambda experts: [(fault(gate_up), down) for gate_up, down in experts],
    }[method]
    monkeypatch.setattr(ops, name, lambda first, *rest: right(spoil(first), *rest))
    assert problems(config, KERNELS[method == "experts"], ops, (FORMS["AWQ"],))
