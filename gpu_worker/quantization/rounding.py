"""`--quantization`: rounds a float checkpoint to 8 bits as it loads, one matrix at a time.

Each output gets the scale that brings its largest weight to the end of the range. That is taken
over the whole row, whatever part of it a rank keeps, so every layout has the same weights.
"""

from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.quantized import Form, QuantizedMatrix, round_matrix
from gpu_worker.platform.heap import return_freed_memory
from gpu_worker.quantization.format import StoredMatrix

# Outliers among a token's activations survive FP8's exponent, and would not survive int8.
FORMS = {"int8": Form(element="int8"), "fp8": Form(element="fp8", rounds_inputs=True)}


class Rounding:
    """A `Format` whose files hold floats."""

    def __init__(self, element: str) -> None:
        self.name = f"{element}, rounded as it loads"
        self._form = FORMS[element]
        self.forms = frozenset([self._form])

    def form(self, module: str) -> Form | None:
        return self._form if ".layers." in module else None

    def read(self, matrix: StoredMatrix, weights: Weights) -> QuantizedMatrix | None:
        if matrix.exact:
            return None
        return_freed_memory()  # or the float32 copies of earlier matrices would pile up
        return round_matrix(read_floats(matrix, weights), self._form, weights.device)


def read_floats(matrix: StoredMatrix, weights: Weights) -> Tensor:
    name, outputs, inputs, rows, expert, experts, transposed, _ = matrix
    if expert is None:
        return weights.read_floats(f"{name}.weight", (outputs, inputs), rows)
    one = range(expert, expert + 1)
    if transposed:
        return weights.read_floats(name, (experts, inputs, outputs), one, range(inputs), rows)[0].T
    return weights.read_floats(name, (experts, outputs, inputs), one, rows)[0]
