"""What a source of drafts must do."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.platform.copies import Array
from octavo_core.protocol.plan import Plan

NO_DRAFT = -1


class Drafter(Protocol):
    """It reads the row tables and never waits for the device. A wrong guess costs only time."""

    def track(self, plan: Plan, fresh_blocks: Sequence[int]) -> None:
        """Follow every plan, drafts or not. This must cost next to nothing."""

    def propose(self, rows: Array, wanted: Array) -> Tensor:
        """Guess up to wanted[i] tokens to follow the next input of row rows[i].

        Returns [rows, the most wanted] int32, each row filled up with NO_DRAFT.
        """

    def capture(self, record: GraphCapture) -> None:
        """Record whatever graphs it uses."""
