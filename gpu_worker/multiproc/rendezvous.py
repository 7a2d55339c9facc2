"""Brings a rank into torch.distributed: NCCL for tensors on a GPU, gloo for those on the CPU."""

import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from gpu_worker.distributed.group import Group
from gpu_worker.platform.device import make_current
from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings

# Heartbeats find a failed rank. This only has to outlast the slowest rank's loading.
_TIMEOUT = timedelta(hours=2)


def join_group(
    rank: int,
    parallel: ParallelSettings,
    device: torch.device,
    own_address: str,
    store_address: tuple[str, int],
    listener: socket.socket | None,
) -> Group:
    """Rank 0 brings the listener: left to itself, torch would listen on every interface."""
    _use_interface_of(own_address)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        *store_address,
        world_size=parallel.ranks,
        is_master=listener is not None,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    _agree_on_device(store, rank, device)
    make_current(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=parallel.ranks, timeout=_TIMEOUT
    )
    return form_group(rank, parallel, device)


def form_group(rank: int, parallel: ParallelSettings, device: torch.device) -> Group:
    """Every rank of torch.distributed calls this at once."""
    tp_size, dp_size = parallel.tensor_parallel_size, parallel.data_parallel_attention_size
    ranks = torch.arange(parallel.ranks).view(-1, dp_size, tp_size)
    group = Group(
        rank=rank,
        tp_size=tp_size,
        pp_size=parallel.pipeline_parallel_size,
        dp_size=dp_size,
        expert_parallel=parallel.enable_expert_parallel,
        local_size=parallel.local_ranks,
        pads_exchange=device.type == "cuda",
        tp_group=_own_group(rank, ranks),
        dp_group=_own_group(rank, ranks.transpose(1, 2)) if dp_size > 1 else None,
    )
    _warm_up(group, device)
    return group


def _own_group(rank: int, ranks: torch.Tensor) -> "dist.ProcessGroup":
    """Each run along the last dimension is a group. Every rank must take part in making all."""
    runs = ranks.flatten(end_dim=-2).tolist()
    groups: list[dist.ProcessGroup] = [dist.new_group(run, timeout=_TIMEOUT) for run in runs]
    return next(group for group, run in zip(groups, runs, strict=True) if rank in run)


def _agree_on_device(
    store: dist.Store,  # type: ignore[name-defined]
    rank: int,
    device: torch.device,
) -> None:
    """A node whose GPUs are missing picks its CPU, and NCCL would wait for it without a word."""
    if rank == 0:
        store.set("device", device.type)
    elif (first := store.get("device").decode()) != device.type:
        raise StartupError(
            f"Rank {rank} computes on {device.type} but rank 0 on {first}; check that every node "
            f"sees its GPUs, or give all the same --device."
        )


def _use_interface_of(address: str) -> None:
    """Talk over the interface that reaches node 0: on one machine, that is loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # "=" asks for an exact match


def _warm_up(group: Group, device: torch.device) -> None:
    """NCCL takes its buffers on first use, which must come before the KV pool takes the rest."""
    probe = torch.zeros((1, 1), device=device)
    group.all_gather(group.all_reduce(probe))
    if group.dp_size > 1:
        group.all_to_all(group.all_gather_rows(probe))
    if group.pp_rank > 0:
        group.receive(probe)
    if group.pp_rank < group.pp_size - 1:
        group.send(probe).wait()
