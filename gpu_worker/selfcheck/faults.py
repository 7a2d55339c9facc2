"""Remembers CUDA faults from one process to the next.

After an illegal access or instruction no CUDA call works again in that process, so it cannot step
down by itself. It leaves a note in the cache folder, and whoever restarts it gets a worker that
starts one step lower. A note lapses after a day, since the card and not the kernel may be at fault.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum

import torch

from gpu_worker.engine import Engine, LaunchedStep
from gpu_worker.platform.cache_folder import cache_folder
from gpu_worker.platform.device import is_cuda_fault
from gpu_worker.selfcheck.kernels import describe
from octavo_core.errors import RestartNeeded
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

LAPSES_SECONDS = 24 * 3600

Watching = Callable[[], AbstractContextManager[None]]


class Level(IntEnum):
    """How far down to start. Each level includes those before it."""

    FULL = 0
    NO_REPLAY = 1
    SIMPLER_KERNELS = 2
    PYTORCH = 3


class FaultNote:
    def __init__(self, model: str, device: torch.device) -> None:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        key = repr((model, card, torch.__version__)).encode()
        self.path = cache_folder() / "faults" / hashlib.sha256(key).hexdigest()[:32]
        # Read once, so that ranks which meet one fault together all write the same level.
        self.level = Level.FULL
        with suppress(OSError, ValueError):
            if time.time() - self.path.stat().st_mtime < LAPSES_SECONDS:
                self.level = Level(int(self.path.read_text()))

    @contextmanager
    def watching(self, settings: WorkerSettings) -> Iterator[None]:
        """Turns a CUDA fault into `RestartNeeded`, if the next start will be any different."""
        try:
            yield
        except RuntimeError as error:
            last = self.level is Level.PYTORCH
            if last or settings.kernel_check != "step-down" or not is_cuda_fault(error):
                raise
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.write_text(str(self.level + 1))
            except OSError as obstacle:
                logger.warning("The fault cannot be noted in %s: %s.", self.path, obstacle.strerror)
                raise error from None
            raise RestartNeeded(
                f"A kernel crashed ({describe(error)}), so the next start will be one step down."
            ) from error


class WatchedEngine:
    """An `Engine` whose faults are noted. One may show at a launch, or when a step is read."""

    def __init__(self, engine: Engine, watching: Watching) -> None:
        self.spec, self.tokenizer_bundle = engine.spec, engine.tokenizer_bundle
        self.adapters, self.check, self.close = engine.adapters, engine.check, engine.close
        self.images = engine.images
        self.kv_connector = engine.kv_connector
        self._engine, self._watching = engine, watching

    def launch(self, plan: Plan) -> LaunchedStep:
        with self._watching():
            return _WatchedStep(self._engine.launch(plan), self._watching)


@dataclass(frozen=True, slots=True)
class _WatchedStep:
    step: LaunchedStep
    watching: Watching

    def done(self) -> bool:
        with self.watching():
            return self.step.done()

    def result(self) -> StepResult:
        with self.watching():
            return self.step.result()
