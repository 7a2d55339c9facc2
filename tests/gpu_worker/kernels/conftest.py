"""Every case runs on each implementation of `Ops` and is compared with `reference`."""

import pytest
import torch

from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.ops import TorchOps
from tests.support.backends import fastest_ops
from tests.support.kernel_backend import Backend


@pytest.fixture(
    params=["native", "torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def backend(request):
    torch.manual_seed(0)
    if request.param == "cuda":
        yield Backend("cuda", fastest_ops(torch.device("cuda")), "cuda")
        return
    if request.param != "interpreter":
        ops = NativeOps.build(threads=2) if request.param == "native" else TorchOps()
        yield Backend(request.param, ops, "cpu")
        return
    pytest.importorskip("triton", minversion="3.7", reason="older interpreters fail on NumPy 2.4")
    from gpu_worker.kernels.gpu.ops import TritonOps
    from tests.support.triton_modes import interpreting

    with interpreting():
        # Few processors, so that small cases cover both split and unsplit contexts.
        yield Backend("interpreter", TritonOps(processors=3), "cpu")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["f32", "f16", "bf16"])
def dtype(request, backend):
    if request.param == torch.bfloat16 and backend.name == "interpreter":
        pytest.skip("Triton's interpreter gets bfloat16 arithmetic wrong")
    return request.param
