"""The command that fetches a model ahead of the workers that will serve it."""

import typer

from octavo.cli.options import Model
from octavo.install import require_worker_extra
from octavo_core.runtime import logs
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.peers import KVPortSettings
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings
from octavo_core.settings.worker import WorkerSettings


def download(
    model: Model,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    dial: DialSettings,
    rebalance: RebalanceSettings,
    kv_port: KVPortSettings,
    service: ServiceSettings,
) -> None:
    """Fetch the files that `octavo worker` would with the same flags, and print their folders."""
    require_worker_extra()
    from gpu_worker.checkpoint.checkpoint import open_checkpoint
    from gpu_worker.distributed.group import Group
    from gpu_worker.lora.sources import locate_modules
    from gpu_worker.speculation.pairing import open_draft, open_head

    logs.configure("download", service)
    checkpoint = open_checkpoint(model, worker)
    folders = [checkpoint.folder]
    if worker.tokenizer or not checkpoint.gguf:  # whose own tokenizer is no download
        folders.append(checkpoint.tokenizer_folder)
    if head := open_head(model, checkpoint, worker, Group.single()):
        folders.append(head.folder)
    elif worker.spec_model and worker.max_drafts:
        folders.append(open_draft(worker.spec_model, worker, None).folder)
    for folder in dict.fromkeys(folders + locate_modules(worker)):
        typer.echo(folder)
