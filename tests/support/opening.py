"""Opens a model's files as a worker does, without loading its weights."""

import json
from pathlib import Path

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from octavo_core.settings.worker import WorkerSettings


def opened(model, **settings):
    return open_checkpoint(str(model), WorkerSettings(**settings))


def config_of(folder, raw, **settings):
    """Writes `raw` as the folder's config.json. Returns what a worker makes of that alone."""
    Path(folder, "config.json").write_text(json.dumps(raw))
    return opened(folder, load_format="dummy", **settings).config
