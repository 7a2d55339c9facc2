"""Keeps the winner of each timing on disk, so that a card is timed once."""

import hashlib
import logging
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gpu_worker.kernels import gpu
from gpu_worker.kernels.gpu.choices import Choice
from gpu_worker.platform.cache_folder import cache_folder

logger = logging.getLogger(__name__)


class ChoiceCache:
    """A file for each choice, named for all that its timing depends on, and replaced whole.

    So ranks and replicas share the folder without a lock. A file counts only if it spells out its
    choice and one of the candidates, and anything else is timed again.
    """

    def __init__(self, device: torch.device, processors: int) -> None:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        kernels = [path.read_bytes() for path in sorted(Path(gpu.__file__).parent.glob("*.py"))]
        setting = (card, processors, torch.__version__, torch.version.cuda, version("triton"))
        self.folder = cache_folder() / "tuning" / _digest(*setting, kernels)
        self._writable = True

    def read(self, choice: Choice[Any]) -> int | None:
        """The index of the candidate that won."""
        entries = [_entry(choice, index) for index in range(len(choice.candidates))]
        with suppress(OSError, ValueError):
            return entries.index(self._path(choice).read_bytes())
        return None

    def write(self, choice: Choice[Any], index: int) -> None:
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_entry(choice, index))
            partial.replace(self._path(choice))
        except OSError as error:
            if self._writable:
                logger.warning(
                    "The timings cannot be kept in %s (%s), so each start will repeat them. Set "
                    "XDG_CACHE_HOME to a folder that can be written.",
                    self.folder,
                    error.strerror,
                )
            self._writable = False

    def _path(self, choice: Choice[Any]) -> Path:
        return self.folder / _digest(choice.name, choice.candidates)


def _entry(choice: Choice[Any], index: int) -> bytes:
    return f"{choice.name}\n{choice.candidates[index]!r}\n".encode()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
