"""Chooses the backend of `Ops` for a device."""

import logging

import torch

from gpu_worker.kernels.native.build import NativeUnavailable
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.ops import Ops

log = logging.getLogger(__name__)


def select_ops(device: torch.device) -> Ops:
    """The operations for a device. Triton is imported only where it will run."""
    if device.type == "cuda":
        from gpu_worker.kernels.gpu.ops import TritonOps

        return TritonOps(torch.cuda.get_device_properties(device).multi_processor_count)
    try:
        return NativeOps.build(torch.get_num_threads())
    except NativeUnavailable as error:
        log.warning("Serving on PyTorch's slower kernels. %s", error)
    from gpu_worker.kernels.cpu.ops import TorchOps

    return TorchOps()
