"""Fake LoRA adapters, for the fake engine: a folder's weights are any bytes. It imports no torch.

Everything around them is real: the allowed places, the store, the library and the planner.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from gpu_worker.lora.sources import CONFIG_FILE, WEIGHT_FILES
from octavo_core.errors import StartupError

BROKEN = "broken"  # weights that cannot be read


def digest_of(weights):
    return hashlib.sha256(weights.encode()).hexdigest()


def write_adapter(folder, weights):
    """Returns its digest, for `expected_output`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text("{}")
    (folder / WEIGHT_FILES[0]).write_text(weights)
    return digest_of(weights)


@dataclass(frozen=True)
class FakeAdapter:
    digest: str
    rank: int = 8


class FakeSlots:
    def __init__(self):
        self.held = {}

    def read(self, folder):
        file = folder / WEIGHT_FILES[0]
        if not file.exists() or (weights := file.read_text()) == BROKEN:
            raise StartupError(f"{folder} holds no adapter that the fake can read.")
        return FakeAdapter(digest_of(weights))

    def pinned(self, adapter):
        return adapter
