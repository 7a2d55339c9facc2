"""What a source of drafts must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array
from octavo_core.protocol.plan import Plan

NO_DRAFT = -1


class Drafter(ABC):
    """It reads the request table and never waits for the device. A wrong guess costs only time.

    Only `propose` must be defined. The other methods are for a drafter that keeps state.
    """

    aux_layers: Sequence[int] = ()  # of the target model, whose inputs `observe` is to be shown

    def track(self, plan: Plan) -> None:  # noqa: B027
        """Follow every plan, drafts or not. This must cost next to nothing."""

    @abstractmethod
    def propose(self, rows: Array, wanted: Array) -> Tensor:
        """Guess up to wanted[i] tokens to follow the next input of row rows[i].

        Returns [rows, the most wanted] int32, each row filled up with NO_DRAFT.
        """

    def observe(  # noqa: B027
        self, inputs: StepInputs, output: ForwardOutput, accepted: Tensor | None
    ) -> None:
        """See a step's hidden states, once its tokens are in the table, if this rank samples.

        `accepted` is by entry, and None if nothing was drafted. The next step overwrites `output`.
        """

    def capture(self, record: GraphCapture) -> None:  # noqa: B027
        """Record whatever graphs it uses."""

    def record(self, ops: NativeOps) -> None:  # noqa: B027
        """The same on a CPU."""
