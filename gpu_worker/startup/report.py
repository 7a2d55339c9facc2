"""`octavo check`: the long form of the start-up check, with each kernel's error and speed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.kv_cache.float8 import kv_dtype_of
from gpu_worker.platform.device import choose_device, choose_dtype, limit_threads, make_current
from gpu_worker.quantization.choose import choose_format
from gpu_worker.selfcheck.kernels import Outcome, check_kernel
from gpu_worker.selfcheck.shapes import shapes_of, with_format
from gpu_worker.selfcheck.tuning import tune
from gpu_worker.startup.adapters import lora_rank
from gpu_worker.startup.builder import load_engine
from octavo_core.protocol.replica import ModelSpec
from octavo_core.settings.worker import WorkerSettings


class Row(NamedTuple):
    kernel: Kernel
    backend: str
    outcome: Outcome


def check_kernels(model: str, settings: WorkerSettings) -> Iterator[Row]:
    """Every case of the fastest backend, as it ends. No weight is loaded."""
    device = choose_device(settings)
    make_current(device)
    limit_threads(local_ranks=1)
    checkpoint = open_checkpoint(model, settings)
    config = checkpoint.config
    dtype = choose_dtype(settings, device, config.auto_dtype)
    sizes = dtype, settings.block_size, settings.max_drafts, kv_dtype_of(settings)
    shapes = shapes_of(config, Group.single(), *sizes)
    shapes = with_format(shapes, choose_format(checkpoint, settings.quantization))
    shapes = replace(shapes, lora_rank=lora_rank(settings, checkpoint))
    backends = find_backends(device, settings.cpu_isa)
    ops = backends.by_speed[0]
    with torch.inference_mode():
        for (kernel, backend), problem in tune(backends, [shapes], device).items():
            yield Row(kernel, backend, Outcome("every tiling", math.inf, problem))
        for kernel in Kernel:
            for outcome in check_kernel(kernel, ops, shapes, device, thorough=True):
                yield Row(kernel, ops.name, outcome)


def describe_task(model: str, settings: WorkerSettings) -> str:
    return str(open_checkpoint(model, settings).pooling or "It generates text.")


def check_start(model: str, settings: WorkerSettings) -> ModelSpec:
    """Start as a worker would, and raise if it would have to step down."""
    engine = load_engine(model, replace(settings, kernel_check="strict"), Group.single())
    engine.close()
    return engine.spec.model
