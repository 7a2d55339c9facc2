import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from gpu_worker.kernels.pytorch import linear

PROGRAM = """
import psutil, torch
from gpu_worker.kernels.pytorch.linear import prepare_linear

linears = [prepare_linear(torch.randn(width, 64)) for width in (64, 256)]
before = psutil.Process().memory_info().rss
for rows in range(1, 513):
    for linear in linears:
        linear(torch.randn(rows, 64))
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def test_steps_of_every_size_leave_little_memory_behind():
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=env)) < 200


@pytest.mark.parametrize(
    "make_weight",
    [
        pytest.param(lambda w: w.bfloat16().float(), id="from_bfloat16"),
        pytest.param(lambda w: w, id="true_float32"),
        pytest.param(lambda w: w.bfloat16().float() * 2**22, id="too_large_for_float16"),
        pytest.param(lambda w: w.bfloat16().float() * 2**-14, id="too_small_for_float16"),
    ],
)
def test_it_keeps_float32_accuracy_whatever_the_weights(make_weight):
    weight, x = make_weight(torch.randn(200, 576) * 0.05), torch.randn(5, 576)
    exact = F.linear(x.double(), weight.double())
    assert torch.dist(linear.prepare_linear(weight)(x), exact) < 1e-6 * exact.norm()


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="not x86")
def test_it_halves_the_weights_of_a_16_bit_checkpoint():
    weight = (torch.randn(200, 576) * 0.02).bfloat16().float()
    assert linear.half_packed(weight, None) is not None


def test_it_works_without_pytorchs_private_routes(monkeypatch):
    def absent(*args):
        raise RuntimeError("not built for this processor")

    monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", absent)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", absent)
    weight, bias, x = torch.randn(8, 16).half().float(), torch.randn(8), torch.randn(2, 16)
    assert torch.equal(linear.prepare_linear(weight, bias)(x), F.linear(x, weight, bias))
