"""Gives a rank its KV connector: its part of the tiers, if the memory is there, and a transport."""

from dataclasses import replace
from functools import partial

import torch

from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.kv_connector.array_memory import ArrayMemory
from gpu_worker.kv_connector.connector import RankConnector
from gpu_worker.kv_connector.disk import DiskTier
from gpu_worker.kv_connector.entries import Shape
from gpu_worker.kv_connector.gpu_memory import GpuMemory, bounce_bytes
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from gpu_worker.kv_connector.host_tier import Changed
from gpu_worker.kv_connector.memory import BlockMemory
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.kv_layout import agree_on_shape, shard_of
from gpu_worker.startup.kv_sizing import GIB
from gpu_worker.startup.parts import RunnerParts
from octavo_core.errors import StartupError
from octavo_core.protocol.kv_transfer import STATE, KVSpec
from octavo_core.runtime.cgroup import available_memory
from octavo_core.settings.peers import PeerSettings


def connect(runner: ModelRunner, parts: RunnerParts, peers: PeerSettings | None) -> None:
    """Every rank calls this at once. The `KVSpec` has the replica's layout and the rank's sizes."""
    settings, group, pool = parts.settings, parts.group, runner.model_forward.pool
    if not (peers or settings.has_kv_tier):
        return
    layout, shape = agree_on_shape(runner, parts)
    # An entry is of use only if every shard has it, so all get room for as many.
    replica_bytes = sum(group.gather(shape.block_bytes))
    host_blocks = settings.kv_host_bytes // replica_bytes
    buffer_blocks = kv_sizing.disk_buffer_blocks(parts.demand, len(pool.blocks))
    _check_host_memory(parts, pool, host_blocks, buffer_blocks, replica_bytes)
    disk_bytes = settings.kv_disk_bytes * shape.block_bytes // replica_bytes
    memory = _block_memory(parts, pool)
    try:
        runner.kv_connector = connector = RankConnector(
            shape,
            memory,
            shard=shard_of(group),
            host_blocks=host_blocks,
            open_disk=partial(_open_disk, parts, disk_bytes, shape) if disk_bytes else None,
            buffer_blocks=buffer_blocks,
            transport=GrpcTransport(peers, shape, group.rank % group.local_size) if peers else None,
            padding=_padding(pool, parts.span, shape),
        )
    except BaseException:
        memory.close()
        raise
    kv = KVSpec(
        layout=layout,
        block_bytes=shape.block_bytes,
        addresses=(connector.address,) if connector.address else (),
        host_blocks=connector.host_blocks,
        disk_blocks=connector.disk_blocks,
    )
    runner.spec = replace(runner.spec, kv=kv)
    kv_sizing.log_tiers(kv.host_blocks, kv.disk_blocks, parts.demand)


def _padding(pool: KVPool, span: int, shape: Shape) -> dict[int, list[slice]]:
    padding = dict(enumerate(pool.layout.block_padding(span)))
    return padding | {STATE: pool.layout.snapshot_padding(shape.snapshot_blocks)}


def _check_host_memory(
    parts: RunnerParts, pool: KVPool, host_blocks: int, buffer_blocks: int, replica_bytes: int
) -> None:
    settings, group = parts.settings, parts.group
    entry_blocks = len(parts.demand.groups) + parts.demand.snapshot_blocks
    if settings.kv_offloading_size and host_blocks < entry_blocks:
        raise StartupError(
            f"--kv-offloading-size {settings.kv_offloading_size:g} holds no prefix of this model, "
            f"so raise it to more than {entry_blocks * replica_bytes / GIB:.2g}."
        )
    if not settings.has_kv_tier:
        return
    own = (host_blocks or buffer_blocks) * pool.layout.block_bytes
    if pool.blocks.is_cpu:  # its pool and its slots take real memory only as they are used
        unused = len(pool.blocks) * parts.demand.block_bytes
        unused += parts.demand.state_bytes(parts.max_num_seqs)
    else:
        unused = bounce_bytes(pool.layout.block_bytes)
    first = group.rank - group.rank % group.local_size
    available = available_memory()
    local = group.gather((own, unused))[first : first + group.local_size]
    wanted, spoken_for = map(sum, zip(*local, strict=True))
    if wanted > (spare := max(available - spoken_for, 0)):
        what = "--kv-offloading-size" if host_blocks else "The buffer of --kv-disk-path"
        raise StartupError(
            f"{what} takes {wanted / GIB:.2f} GiB on this machine, which has "
            f"{spare / GIB:.2f} GiB to spare within its memory limit, so set "
            f"a lower --kv-offloading-size or give the worker more memory."
        )


def _block_memory(parts: RunnerParts, pool: KVPool) -> BlockMemory:
    if pool.blocks.is_cpu:
        return ArrayMemory(pool.blocks.numpy())
    staging = kv_sizing.staging_blocks(parts.settings, parts.demand, len(pool.blocks))
    try:
        return GpuMemory(pool.blocks, staging)
    except torch.OutOfMemoryError as error:
        flag = "gpu-memory-utilization"
        if parts.settings.num_gpu_blocks_override:
            flag = "num-gpu-blocks-override"
        raise StartupError(
            f"The KV tiers need {staging} blocks of the GPU's memory beside the pool, so lower "
            f"--{flag}."
        ) from error


def _open_disk(parts: RunnerParts, budget: int, shape: Shape, changed: Changed) -> DiskTier:
    """The first rank finds a store, and the others open those that were written with it."""
    path, group = parts.settings.kv_disk_path, parts.group
    assert path
    first = None if group.rank else DiskTier(path, budget, shape, changed)
    tag = group.gather(None if first is None else first.tag)[0]
    return (
        DiskTier(path, budget, shape, changed, tag=tag, rank=group.rank) if first is None else first
    )
