"""Decides which kernels a replica serves with, and keeps the account of what it gave up."""

import logging
from collections.abc import Sequence
from datetime import timedelta

import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel, mix_ops
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.select import Backends
from gpu_worker.selfcheck.faults import FaultNote, Level
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import KernelShapes
from gpu_worker.selfcheck.tuning import tune
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)

# A rank that fails amid a step or a capture leaves the others in a collective that never ends.
PATIENCE = timedelta(minutes=15)


class StepDown:
    """Every rank makes the same calls, and all go as low as any one of them must."""

    def __init__(
        self, settings: WorkerSettings, group: Group, device: torch.device, note: FaultNote
    ) -> None:
        self.taken: dict[str, str] = {}  # for each part that stepped down, what serves instead
        self.backends: dict[Kernel, str] = {}  # the names of those that were chosen last
        self._mode = settings.kernel_check
        self._group, self._device = group, device
        self._level = Level.FULL
        self._found_wrong: dict[tuple[Kernel, str], str] = {}  # while tuning, by backend's name
        self._wants_replay = not settings.enforce_eager
        noted = Level(self._lowest(note.level)) if self.checks else Level.FULL
        if noted:
            self.lower_to(noted, f"An earlier start met a CUDA fault (delete {note.path} to retry)")

    @property
    def checks(self) -> bool:
        return self._mode != "off"

    @property
    def replays(self) -> bool:
        return self._wants_replay and self._level < Level.NO_REPLAY

    def lower_to(self, level: Level, reason: str) -> None:
        """Give up replay, and at a lower level the faster backends of `choose_ops` too."""
        if level > Level.NO_REPLAY:
            self._announce(reason, "the faster kernels are left out")
        if self.replays:
            self._announce(reason, "steps run eagerly")
            self.taken["replay"] = "eager steps"
        self._level = max(self._level, level)

    def agree(self, problem: str | None) -> str | None:
        """This rank's problem, or word of another's."""
        if problem is None:
            return "on another rank" if self._lowest(0) else None
        try:
            self._group.min(-1, PATIENCE)
        except RuntimeError as error:
            raise StartupError(
                f"Rank {self._group.rank} failed a check ({problem}), and the other ranks did not "
                f"come to step down with it. If it was recording or replaying steps, use "
                f"--enforce-eager."
            ) from error
        return problem

    @torch.inference_mode()
    def choose_ops(self, backends: Backends, models: Sequence[KernelShapes]) -> Ops:
        """For each kernel, the first backend that passes at the shapes of all these models."""
        by_speed = backends.by_speed
        if backends.missing:
            self._announce(backends.missing, f"{by_speed[0].name}'s slower kernels serve")
            self.taken["kernels"] = by_speed[0].name
        first = {Level.SIMPLER_KERNELS: 1, Level.PYTORCH: len(by_speed)}.get(self._level, 0)
        # Ranks may differ in the backends that they have, so they count from the last.
        start = len(by_speed) - self._group.min(max(len(by_speed) - first, 1))
        # After a fault the defaults serve, since it may have come from another candidate.
        if self.checks and self._level is Level.FULL:
            self._found_wrong = tune(backends, models, self._device)
        chosen = {kernel: self._first_right(kernel, by_speed, start, models) for kernel in Kernel}
        self.backends = {kernel: ops.name for kernel, ops in chosen.items()}
        lowered = {
            str(kernel): ops.name for kernel, ops in chosen.items() if ops is not by_speed[0]
        }
        self.taken |= lowered
        if backends.missing:
            self._wants_replay = False
        elif lowered and any(ops is by_speed[-1] for ops in chosen.values()):
            self.lower_to(Level.NO_REPLAY, "PyTorch's kernels cannot be replayed")
        checked = "They match their references" if self.checks else "They are not checked"
        logger.info(
            "Kernels: %s. %s.", ", ".join(sorted({o.name for o in chosen.values()})), checked
        )
        return mix_ops(chosen)

    def _first_right(
        self, kernel: Kernel, by_speed: Sequence[Ops], start: int, models: Sequence[KernelShapes]
    ) -> Ops:
        for ops, simpler in zip(by_speed[start:], [*by_speed[start + 1 :], None], strict=True):
            if not self.checks or not (problem := self.agree(self._problem(kernel, ops, models))):
                break
            failure = f"The {kernel} kernel of {ops.name} failed its check ({problem})"
            if simpler is None:
                raise StartupError(f"{failure}, and there is no simpler one to step down to.")
            self._announce(failure, f"that of {simpler.name} takes its place")
        return ops

    def _problem(self, kernel: Kernel, ops: Ops, models: Sequence[KernelShapes]) -> str | None:
        if problem := self._found_wrong.get((kernel, ops.name)):
            return problem
        for shapes in models:
            for outcome in check_kernel(kernel, ops, shapes, self._device):
                if outcome.problem:
                    return f"{outcome.case}: {outcome.problem}"
        return None

    def _lowest(self, level: int) -> int:
        return -self._group.min(-level)

    def _announce(self, reason: str, remedy: str) -> None:
        if self._mode == "strict":
            raise StartupError(f"{reason}; --kernel-check strict forbids stepping down.")
        logger.warning("%s. Stepping down: %s.", reason, remedy)
