"""Which device a rank computes on, in which type, and with how many threads."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from octavo_core.errors import StartupError
from octavo_core.runtime.cgroup import available_cores
from octavo_core.settings.worker import WorkerSettings

# PyTorch and Triton both pass on the driver's own words. cuBLAS has its own for the same thing.
_CUDA_FAULT = re.compile(
    "illegal memory access|illegal instruction|misaligned address|unspecified launch failure"
    "|device-side assert|invalid program counter|CUBLAS_STATUS_EXECUTION_FAILED"
)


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
    _require_ampere(index)
    _require_c_compiler()
    return torch.device("cuda", index)


def _require_ampere(index: int) -> None:
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        raise StartupError(
            f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability "
            f"{major}.{minor} and the kernels need 8.0 (Ampere) or later, so choose another GPU "
            "with --device cuda:N or pass --device cpu."
        )


def _require_c_compiler() -> None:
    """Triton builds a Python extension at its first launch. This looks where it will look."""
    named = os.environ.get("CC")
    compilers = ["gcc", "clang"] if named is None else [named]
    if not any(shutil.which(compiler) for compiler in compilers):
        problem = "none is on PATH" if named is None else f"CC names {named!r}, which is not found"
        raise StartupError(
            f"Triton needs a C compiler to run on a GPU and {problem}, so install gcc or clang, "
            "or set CC to a compiler's path."
        )
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise StartupError(
            f"Triton needs Python's headers to run on a GPU and {folders[0]} has no Python.h, so "
            "install them (python3-dev on Debian and Ubuntu)."
        )


def make_current(device: torch.device) -> None:
    """Triton and CUDA graphs launch on the current device, which each thread sets for itself."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator has no exception of its own.
    on_cpu = "allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_cuda_fault(error: BaseException) -> bool:
    """Whether a kernel has crashed, after which no CUDA call works in this process."""
    return isinstance(error, RuntimeError) and _CUDA_FAULT.search(str(error)) is not None


def choose_dtype(settings: WorkerSettings, device: torch.device, native: str) -> torch.dtype:
    if settings.dtype != "auto":
        named: torch.dtype = getattr(torch, settings.dtype)
        return named
    if device.type == "cpu":
        return torch.float32  # most CPUs only emulate 16-bit arithmetic
    return torch.float16 if native == "float16" else torch.bfloat16


def limit_threads(local_ranks: int) -> None:
    """Share the cores among ranks. PyTorch counts the machine's cores, not the container's."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = available_cores(torch.get_num_threads())
        torch.set_num_threads(max(int(cores / local_ranks), 1))
