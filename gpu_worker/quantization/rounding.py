"""`--quantization`: rounds a float checkpoint to 8 bits as it loads, one matrix at a time.

Each output gets the scale that brings its largest weight to the end of the range. That is taken
over the whole row, whatever part of it a rank keeps, so every layout has the same weights.
"""

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.quantized import Form, QuantizedMatrix
from gpu_worker.quantization.format import StoredMatrix

# Outliers among a token's activations survive FP8's exponent, and would not survive int8.
FORMS = {"int8": Form(element="int8"), "fp8": Form(element="fp8", rounds_inputs=True)}
_LARGEST = {"int8": 127, "fp8": 448}
ROWS_AT_ONCE = 1024  # bounds the float32 copy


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
        return round_matrix(read_floats(matrix, weights), self._form, weights.device)


def read_floats(matrix: StoredMatrix, weights: Weights) -> Tensor:
    name, outputs, inputs, rows, expert, experts, transposed, _ = matrix
    if expert is None:
        return weights.read_floats(f"{name}.weight", (outputs, inputs), rows)
    one = range(expert, expert + 1)
    if transposed:
        return weights.read_floats(name, (experts, inputs, outputs), one, range(inputs), rows)[0].T
    return weights.read_floats(name, (experts, outputs, inputs), one, rows)[0]


def round_matrix(weight: Tensor, form: Form, device: torch.device) -> QuantizedMatrix:
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weight), 1, device=device)
    pieces = (torch.split(tensor, ROWS_AT_ONCE) for tensor in (weight, codes, scales))
    for rows, out, scale in zip(*pieces, strict=True):
        wide = rows.to(device).to(torch.float32, copy=True)
        scale.copy_(wide.abs().amax(1, keepdim=True).clamp_(min=1e-30) / _LARGEST[form.element])
        wide /= scale
        if form.element == "fp8":
            out.view(torch.float8_e4m3fn).copy_(wide)
        else:
            out.copy_(wide.round_().add_(form.zero))
    return QuantizedMatrix(form=form, codes=codes, scales=scales)
