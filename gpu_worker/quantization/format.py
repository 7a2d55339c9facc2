"""What a checkpoint format must do: say which forms it holds, and read a matrix into one."""

from typing import NamedTuple, Protocol

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.quantized import Form, QuantizedMatrix


class StoredMatrix(NamedTuple):
    """Some rows of one matrix of the checkpoint, with all their columns."""

    name: str  # of its module, such as model.layers.0.mlp.up_proj, or of a stack of experts
    outputs: int
    inputs: int
    rows: range  # its step may be 2
    expert: int | None = None  # its place in a stack
    experts: int = 0  # in that stack
    transposed: bool = False  # that stack holds floats as [experts, inputs, outputs]
    exact: bool = False  # `--quantization` leaves it as it is


class Format(Protocol):
    @property
    def name(self) -> str:
        """For the log, such as "AWQ"."""

    @property
    def forms(self) -> frozenset[Form]:
        """All that its layers use, for the start-up check."""

    def form(self, module: str) -> Form | None:
        """How this module is stored, or None for floats, as far as is known with no weight read.

        Random weights go by this.
        """

    def read(self, matrix: StoredMatrix, weights: Weights) -> QuantizedMatrix | None:
        """On `weights.device`, or None if the files hold it as floats. They have the last word."""
