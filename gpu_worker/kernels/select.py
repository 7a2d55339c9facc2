"""Chooses the backend of `Ops` for a device."""

import torch

from gpu_worker.kernels.ops import Ops


def select_ops(device: torch.device) -> Ops:
    """The operations for a device. Triton is imported only where it will run."""
    if device.type == "cuda":
        from gpu_worker.kernels.gpu.ops import TritonOps

        return TritonOps(torch.cuda.get_device_properties(device).multi_processor_count)
    from gpu_worker.kernels.cpu.ops import TorchOps

    return TorchOps()
