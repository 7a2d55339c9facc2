"""How many KV blocks a replica has, and the longest context that they allow."""

import logging
from collections.abc import Callable, Iterable

import torch

from gpu_worker.models.model import Model
from gpu_worker.platform.cgroup import available_memory
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

log = logging.getLogger(__name__)

# A CPU's memory is shared with the other services, other replicas and whatever else is running.
CPU_SHARE = 0.2
GIB = 2**30


def block_bytes(models: Iterable[Model], block_size: int, dtype: torch.dtype) -> int:
    """What one block costs this rank, over the keys and values of all its layers."""
    width = sum(heads * head_dim for model in models for heads, head_dim in model.kv_shapes)
    return 2 * width * block_size * dtype.itemsize


def cpu_blocks(settings: WorkerSettings, context: int, per_block: int, local_ranks: int) -> int:
    affordable = int(available_memory() * CPU_SHARE / local_ranks) // per_block
    return min(affordable, settings.max_num_seqs * -(-context // settings.block_size))


def gpu_room(
    device: torch.device,
    run_dummy_steps: Callable[[], None],
    utilization: float,
    graph_share: float,
) -> int:
    """The bytes left for KV, given that `run_dummy_steps` takes as much as any step will.

    CUDA graphs keep scratch memory of their own, taken to be `graph_share` of that.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        run_dummy_steps()
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The GPU has too little memory left for one step, so lower "
            "--max-num-batched-tokens or --max-num-seqs."
        ) from error
    peak = torch.cuda.max_memory_reserved(device) - before
    torch.cuda.empty_cache()
    # The driver also counts what lies outside PyTorch: kernels, NCCL and other processes. What
    # it needs for the graphs themselves comes out of the share that stays free.
    free, total = torch.cuda.mem_get_info(device)
    return int(free - peak * (1 + graph_share) - total * (1 - utilization))


def wanted_context(settings: WorkerSettings, native: int) -> int:
    """The context to aim for, before it is known what fits."""
    if settings.max_model_len is not None and settings.max_model_len > native:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the {native} tokens that the "
            f"model was made for, so lower it."
        )
    return settings.max_model_len or native


def fit_context(settings: WorkerSettings, wanted: int, blocks: int, on_gpu: bool) -> int:
    if settings.num_gpu_blocks_override:
        remedy = "raise --num-gpu-blocks-override"
    elif on_gpu:
        remedy = "raise --gpu-memory-utilization or --tensor-parallel-size"
    else:
        remedy = "free some memory or size the pool with --num-gpu-blocks-override"
    if blocks < 1:
        raise StartupError(f"No memory is left for the KV pool, so {remedy}.")
    fits = blocks * settings.block_size + 1  # a request's last token needs no KV
    if settings.max_model_len is not None and wanted > fits:
        raise StartupError(
            f"--max-model-len {wanted} does not fit the KV pool, which allows {fits} tokens, so "
            f"lower it or {remedy}."
        )
    return min(wanted, fits)


def log_pool(blocks: int, block_size: int, per_block: int, context: int, native: int) -> None:
    log.info(
        "The KV pool holds %s tokens in %s blocks (%.2f GiB on this rank).",
        f"{blocks * block_size:,}",
        f"{blocks:,}",
        blocks * per_block / GIB,
    )
    if context == native:
        reason = "all that the model was made for"
    elif context > blocks * block_size:
        reason = f"the most that fits, of the model's {native:,}"
    else:
        reason = "as --max-model-len says"
    log.info("The context is %s tokens: %s.", f"{context:,}", reason)
