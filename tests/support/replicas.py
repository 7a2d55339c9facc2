"""Replicas of several real ranks, and the processes behind them."""

import psutil

from gpu_worker.multiproc.launch import start_engine
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.worker import WorkerSettings

WORKER = {"device": "cpu", "num_gpu_blocks_override": 256, "block_size": 4, "max_num_seqs": 16}


def start(model, tensor=1, stages=1, experts=False, parallel=None, peers=None, **worker):
    layout = {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": stages,
        "enable_expert_parallel": experts,
        "rank_timeout": 60,  # a test machine may be busy
    }
    settings = WorkerSettings(**WORKER | worker), ParallelSettings(**layout | (parallel or {}))
    return start_engine(str(model), *settings, peers=peers)


def rank_processes(parent=None):
    """The live ranks that a process has started, by number."""
    ranks = {}
    for child in psutil.Process(parent).children():
        if alive(child) and "gpu_worker.multiproc.rank_main" in (command := child.cmdline()):
            ranks[int(command[-1])] = child
    return ranks


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
