"""What a source of drafts must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpu_worker.batch.dp_metadata import DPMetadata
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.forward.cuda_graph import GraphCapture
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array
from octavo_core.protocol.plan import Plan


class Drafter(ABC):
    """It reads the request table and never waits for the device. A wrong guess costs only time.

    Only `propose` must be defined. The other methods are for a drafter that keeps state.
    """

    aux_layers: Sequence[int] = ()  # of the target model, whose inputs `observe` is to be shown
    # Every rank has it, and a step runs its kernel by itself. So `propose` is called only when the
    # host must see the drafts before the step.
    in_step = False
    # Every rank has it, and those of the last stage draft together. If neither, rank 0 alone has.
    on_last_stage = False

    def track(self, plan: Plan) -> None:  # noqa: B027
        """Follow every plan, drafts or not. This must cost next to nothing."""

    @abstractmethod
    def propose(self, rows: Array, wanted: Array) -> None:
        """Write up to wanted[i] tokens behind the next input of row rows[i].

        Their number goes in the table's `drafted`. The plan's own changes may still be queued, so
        `flush` the table before reading it outside a step.
        """

    def propose_among(self, dp: DPMetadata | None, rows: Array, wanted: Array) -> None:
        """Called for it, also with no rows if another attention rank has some."""
        if len(rows):
            self.propose(rows, wanted)

    def observe(self, inputs: StepInputs, output: ForwardOutput) -> None:  # noqa: B027
        """See a step's hidden states, once its tokens are in the table, if this rank samples.

        `computed` has moved past the drafts that stood. `output` may have more rows than the
        batch has tokens, and any replay may overwrite its `aux`, which is that of all the stages.
        """

    def capture(self, record: GraphCapture) -> None:  # noqa: B027
        """Record whatever graphs it uses."""

    def record(self, launcher: Launcher) -> None:  # noqa: B027
        """The same on a CPU."""
