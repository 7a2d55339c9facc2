"""Which device a rank computes on, in which type, and with how many threads."""

import os
import re

import torch

from gpu_worker.cgroup import cpu_quota
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings


def choose_device(settings: WorkerSettings, local_rank: int = 0) -> torch.device:
    """The ranks on one machine take consecutive GPUs, starting from the one named."""
    name = settings.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:[0-9]+)?", name):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= (visible := torch.cuda.device_count()):
        raise StartupError(
            f"GPU {index} is needed but PyTorch sees {visible} GPUs, so change --device, "
            "run fewer ranks, or install a CUDA build of PyTorch."
        )
    return torch.device("cuda", index)


def make_current(device: torch.device) -> None:
    """Triton and CUDA graphs launch on the current device, which each thread sets for itself."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(settings: WorkerSettings, device: torch.device, native: str) -> torch.dtype:
    if settings.dtype != "auto":
        named: torch.dtype = getattr(torch, settings.dtype)
        return named
    if device.type == "cpu":
        return torch.float32  # most CPUs only emulate 16-bit arithmetic
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 and native != "float16" else torch.float16


def limit_threads(local_ranks: int) -> None:
    """Share the cores among ranks. PyTorch counts the machine's cores, not the container's."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), cpu_quota())
        torch.set_num_threads(max(int(cores / local_ranks), 1))
