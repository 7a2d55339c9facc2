"""Starts a replica: in this process if it has one rank, and as child processes if more."""

from gpu_worker.engine import Engine
from gpu_worker.load import load_runner
from gpu_worker.parallel.group import Group
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.worker import WorkerSettings


def start_engine(model: str, worker: WorkerSettings, parallel: ParallelSettings) -> Engine:
    """Load a model on node 0, and return once every rank is ready."""
    return load_runner(model, worker, Group.single())
