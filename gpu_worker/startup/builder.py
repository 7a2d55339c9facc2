"""From a model's name to a runner that is ready for its first plan."""

import logging
import time

import torch

from gpu_worker.distributed.group import Group
from gpu_worker.forward.cuda_graph import CudaGraphCapture
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.platform.device import (
    choose_device,
    is_out_of_memory,
    limit_threads,
    make_current,
)
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.identity import log_sampling_defaults
from gpu_worker.startup.parts import RunnerParts
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

log = logging.getLogger(__name__)


def load_runner(model: str, settings: WorkerSettings, group: Group) -> ModelRunner:
    """Every rank of a replica calls this at once, and they agree on the size of the pool."""
    device = choose_device(settings)
    on_gpu = device.type == "cuda"
    make_current(device)
    if not on_gpu and group.size == 1:  # a rank among several has taken its share already
        limit_threads(local_ranks=1)

    free_at_start = torch.cuda.mem_get_info(device)[0] if on_gpu else 0
    parts = RunnerParts(model, settings, group, device)
    # The flag counts blocks of all layers, and a block of the pool holds those of one group.
    override = (settings.num_gpu_blocks_override or 0) * len(parts.demand.groups)
    blocks = group.min(override or _measure_blocks(parts, free_at_start))
    context = kv_sizing.fit_context(settings, parts.context, blocks, parts.demand, on_gpu)
    try:
        runner = parts.assemble(blocks, context)
        if on_gpu:
            _warm_up(runner, settings)
        elif isinstance(parts.ops, NativeOps) and not settings.enforce_eager:
            runner.record(parts.ops)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        flag = "num-gpu-blocks-override" if settings.num_gpu_blocks_override else None
        raise StartupError(
            f"A KV pool of {blocks} blocks does not fit in the memory of {device}, so lower "
            f"--{flag or 'gpu-memory-utilization'}."
        ) from error

    native = parts.checkpoint.config.max_context
    kv_sizing.log_pool(blocks, parts.demand, context, parts.context, native)
    log_sampling_defaults(runner.spec.model)
    return runner


def _measure_blocks(parts: RunnerParts, free_at_start: int) -> int:
    settings = parts.settings
    if parts.device.type == "cpu":
        return kv_sizing.cpu_blocks(settings, parts.context, parts.demand, parts.group.local_size)

    def profile_run() -> None:
        trial = parts.assemble(1, parts.context)
        run_dummy_steps(trial)
        trial.close()

    utilization = settings.gpu_memory_utilization
    room = kv_sizing.gpu_room(
        parts.device, profile_run, utilization, parts.graph_share, free_at_start
    )
    return room // parts.demand.block_bytes


def _warm_up(runner: ModelRunner, settings: WorkerSettings) -> None:
    started = time.monotonic()
    run_dummy_steps(runner)
    if not settings.enforce_eager:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        runner.capture(CudaGraphCapture())
        taken = free - torch.cuda.mem_get_info()[0]
        log.info("The CUDA graphs take %.2f GiB.", taken / kv_sizing.GIB)
    log.info("Warmed up in %.1f s.", time.monotonic() - started)
