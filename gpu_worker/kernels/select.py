"""The backends of `Ops` that a device has. Triton is imported only where it will run."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from gpu_worker.kernels.native.build import NativeUnavailable, choose_instruction_set
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.pytorch.ops import TorchOps

if TYPE_CHECKING:
    from gpu_worker.kernels.gpu.ops import TritonOps


class Backends(NamedTuple):
    by_speed: tuple[Ops, ...]  # fastest first; the last is PyTorch's
    missing: str | None = None  # why the fastest is not among them, if it is not
    tunable: "TritonOps | None" = None  # the fastest, if it has choices for a timing to make


def find_backends(device: torch.device, cpu_isa: str = "auto") -> Backends:
    if device.type == "cuda":
        from gpu_worker.kernels.gpu.ops import TritonOps
        from gpu_worker.kernels.pytorch.portable import PortableOps

        card = torch.cuda.get_device_properties(device)
        processors = card.multi_processor_count
        fastest = TritonOps(processors, capability=10 * card.major + card.minor)
        return Backends((fastest, TritonOps(processors, False), PortableOps()), tunable=fastest)
    try:
        native = NativeOps.build(torch.get_num_threads(), choose_instruction_set(cpu_isa))
    except NativeUnavailable as error:
        return Backends((TorchOps(),), missing=str(error).rstrip("."))
    return Backends((native, TorchOps()))
