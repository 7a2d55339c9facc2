"""Gives each data-parallel replica its own GPUs, or its share of the cores."""

import os
import shutil
import subprocess

from octavo_core.errors import StartupError
from octavo_core.runtime.cgroup import available_cores


def share_devices(device: str, replicas: int, ranks: int) -> list[dict[str, str]]:
    """The environment of each replica's worker, for replicas of `ranks` ranks."""
    if replicas == 1:
        return [{}]
    if ":" in device:
        raise StartupError(
            f"--device {device} is one GPU; choose the GPUs of --data-parallel-size {replicas} "
            "with CUDA_VISIBLE_DEVICES."
        )
    gpus = [] if device == "cpu" else _visible_gpus()
    if not gpus and device != "cuda":
        threads = max(1, available_cores() // (replicas * ranks))
        return [{"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}] * replicas
    if len(gpus) < replicas * ranks:
        raise StartupError(
            f"--data-parallel-size {replicas} needs {replicas * ranks} GPUs, "
            f"but {len(gpus)} are visible."
        )
    shares = (gpus[i * ranks : (i + 1) * ranks] for i in range(replicas))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def _visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.replace(" ", "").split(",") if gpu and gpu != "-1"]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.split() if listing.returncode == 0 else []
