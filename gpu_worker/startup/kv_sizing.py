"""How many KV blocks a replica has, the longest context that they allow, and its slots of state."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpu_worker.checkpoint.config import ModelConfig
from octavo_core.errors import StartupError
from octavo_core.protocol.replica import KVGroupSpec
from octavo_core.runtime.cgroup import available_memory
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

# A CPU's memory is shared with the other services, other replicas and whatever else is running.
CPU_SHARE = 0.2
GIB = 2**30
# Nor does a CPU compute fast enough to use much: the most of these tokens, contexts and bytes.
CPU_TOKENS = 32_768
CPU_CONTEXTS = 4
CPU_BYTES = GIB
CPU_SNAPSHOTS = 64  # of recurrent state, besides
# The most of the cache's memory that the slots of running requests' recurrent state take.
SLOT_SHARE = 0.5
# Kept free on a crowded card, for what the driver needs to hold the graphs.
GPU_HEADROOM = 4 * GIB
# The most of a GPU's pool that is given up to hold evicted blocks until PCIe has taken them.
STAGING_SHARE = 0.125
# Of host memory on each rank, for blocks on their way to a disk tier with no host tier above it.
DISK_BUFFER_BYTES = 512 * 2**20


@dataclass(frozen=True, slots=True)
class KVDemand:
    """What a request asks of the pool."""

    groups: tuple[KVGroupSpec, ...]
    block_size: int
    block_bytes: int  # on this rank, a draft model's included
    step_tokens: int
    slot_bytes: int = 0  # one request's recurrent state, likewise
    snapshot_blocks: int = 0
    exchange_bytes: int = 0  # that sending tokens to their experts may take on a CPU
    pools: bool = False  # a request is all prompt

    def state_bytes(self, seqs: int) -> int:
        return (seqs + 1) * self.slot_bytes  # padding has a slot too

    def blocks_for(self, tokens: int) -> int:
        """The most that it holds at once while that many of its tokens get KV."""
        return sum(g.max_blocks(tokens, self.step_tokens, self.block_size) for g in self.groups)

    @property
    def evicted_in_flight(self) -> int:
        """The blocks that two full steps take, each with a snapshot."""
        columns = -(-self.step_tokens // self.block_size)
        return 2 * (columns * len(self.groups) + self.snapshot_blocks)

    def longest_context(self, blocks: int, most: int) -> int:
        # A generated last token needs no KV, so the count of lengths that fit is the context.
        return bisect_right(range(self.pools, most + self.pools), blocks, key=self.blocks_for)


def override_blocks(settings: WorkerSettings, demand: KVDemand) -> int:
    """The flag counts --block-size tokens of all layers. A block of the pool holds one group's."""
    tokens = (settings.num_gpu_blocks_override or 0) * settings.block_size
    return -(-tokens // demand.block_size) * len(demand.groups)


def fit_seqs(wanted: int, room: int, demand: KVDemand, context: int | None) -> int:
    """How many requests may run, if the pool and the slots have so many bytes between them.

    The slots give way to a `context` that the user has asked for.
    """
    if not demand.slot_bytes:
        return wanted
    needed = demand.blocks_for(context - 1 + demand.pools) * demand.block_bytes if context else 0
    share = min(int(room * SLOT_SHARE), room - needed)
    return max(1, min(wanted, share // demand.slot_bytes - 1))


def cpu_room(local_ranks: int) -> int:
    return int(available_memory() * CPU_SHARE / local_ranks)


def cpu_blocks(seqs: int, context: int, demand: KVDemand, room: int) -> int:
    affordable = room // demand.block_bytes

    def blocks(tokens: int) -> int:
        # Blocks behind a window are still worth keeping, for prefix hits.
        return -(-tokens // demand.block_size) * len(demand.groups)

    fillable = seqs * blocks(context)
    usable = max(
        blocks(CPU_TOKENS), CPU_CONTEXTS * blocks(context), CPU_BYTES // demand.block_bytes
    )
    return min(affordable, min(fillable, usable) + CPU_SNAPSHOTS * demand.snapshot_blocks)


def gpu_unused(device: torch.device, utilization: float, free_at_start: int) -> int:
    """What the worker may still take: `utilization` of the card in all, or as much as was free."""
    torch.cuda.empty_cache()
    # Asked of the driver, which also counts what lies outside PyTorch, such as kernels.
    free, total = torch.cuda.mem_get_info(device)
    wanted = total * utilization
    allowed = min(wanted, free_at_start - min(total - wanted, GPU_HEADROOM))
    return int(allowed - (free_at_start - free))


def gpu_room(
    device: torch.device,
    profile_run: Callable[[], None],
    utilization: float,
    graph_share: float,
    free_at_start: int,
    state_bytes: int = 0,
) -> int:
    """The bytes left for the pool and the slots, if `profile_run` takes as much as any step will.

    That run also allocates `state_bytes` of slots. The graphs' scratch memory is taken to be
    `graph_share` of a step's.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        profile_run()
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The GPU has too little memory left for one step, so lower "
            "--max-num-batched-tokens or --max-num-seqs."
        ) from error
    peak = torch.cuda.max_memory_reserved(device) - before - state_bytes
    unused = gpu_unused(device, utilization, free_at_start)
    wanted = torch.cuda.mem_get_info(device)[1] * utilization
    if free_at_start < wanted - GIB:  # more than the CUDA context explains
        logger.warning(
            "--gpu-memory-utilization asks for %.1f GiB, but other processes leave only %.1f.",
            wanted / GIB,
            free_at_start / GIB,
        )
    return int(unused - peak * (1 + graph_share))


def staging_blocks(settings: WorkerSettings, demand: KVDemand, blocks: int) -> int:
    """Of a GPU that has room for `blocks`."""
    if not settings.has_kv_tier:
        return 0
    return min(demand.evicted_in_flight, math.ceil(max(blocks, 0) * STAGING_SHARE))


def disk_buffer_blocks(demand: KVDemand, blocks: int) -> int:
    """Beside a pool of `blocks`. A small one needs no more than a few times its size."""
    return min(max(DISK_BUFFER_BYTES // demand.block_bytes, demand.evicted_in_flight), 4 * blocks)


def wanted_context(settings: WorkerSettings, native: int) -> int:
    """The context to aim for, before it is known what fits."""
    if settings.max_model_len is not None and settings.max_model_len > native:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the {native} tokens that the "
            f"model was made for, so lower it."
        )
    return settings.max_model_len or native


def fit_context(
    settings: WorkerSettings, wanted: int, blocks: int, demand: KVDemand, on_gpu: bool
) -> int:
    if settings.num_gpu_blocks_override:
        remedy = "raise --num-gpu-blocks-override"
    elif on_gpu:
        remedy = "raise --gpu-memory-utilization or --tensor-parallel-size"
    else:
        remedy = "free some memory or size the pool with --num-gpu-blocks-override"
    if blocks < len(demand.groups):
        raise StartupError(f"No memory is left for the KV pool, so {remedy}.")
    fits = demand.longest_context(blocks, wanted)
    if settings.max_model_len is not None and fits < wanted:
        raise StartupError(
            f"--max-model-len {wanted} does not fit the KV pool, which allows {fits} tokens, so "
            f"lower it or {remedy}."
        )
    return fits


def log_block_size(settings: WorkerSettings, demand: KVDemand) -> None:
    if demand.block_size != settings.block_size:
        logger.info(
            "This model's layers fill no block of --block-size evenly, so a block holds %d tokens.",
            demand.block_size,
        )


def log_slots(seqs: int, wanted: int, demand: KVDemand) -> None:
    if demand.snapshot_blocks:
        logger.info(
            "Recurrent state takes %.1f MiB for each running request (%.2f GiB on this rank), and "
            "%s blocks of the pool for each cached prefix.",
            demand.slot_bytes / 2**20,
            demand.state_bytes(seqs) / GIB,
            f"{demand.snapshot_blocks:,}",
        )
    if seqs < wanted:
        logger.info(
            "There is memory for the state of %d requests, so --max-num-seqs is that.", seqs
        )


def log_tiers(host_blocks: int, disk_blocks: int, demand: KVDemand) -> None:
    for tier, blocks in ("host", host_blocks), ("disk", disk_blocks):
        if blocks:
            tokens = blocks // len(demand.groups) * demand.block_size
            logger.info(
                "The %s tier holds %s tokens in %s blocks.", tier, f"{tokens:,}", f"{blocks:,}"
            )


def log_pool(blocks: int, demand: KVDemand, context: int, wanted: int, model: ModelConfig) -> None:
    logger.info(
        "The KV pool holds %s tokens in %s blocks (%.2f GiB on this rank).",
        f"{blocks // len(demand.groups) * demand.block_size:,}",
        f"{blocks:,}",
        blocks * demand.block_bytes / GIB,
    )
    if any(group.window for group in demand.groups):
        logger.info(
            "Sliding-window layers free their blocks, so the longest request holds %s at most.",
            f"{demand.blocks_for(context - 1):,}",
        )
    native = model.max_context
    if context == native and model.longer_context:
        reason = f"the model's short one; --max-model-len may ask for {model.longer_context:,}"
    elif context == native:
        reason = "all that the model was made for"
    elif context < wanted:
        reason = f"the most that fits, of the model's {native:,}"
    else:
        reason = "as --max-model-len says"
    logger.info("The context is %s tokens: %s.", f"{context:,}", reason)
