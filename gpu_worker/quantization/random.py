"""Random quantised weights, for `--load-format dummy` and the start-up check."""

import zlib
from functools import lru_cache

import torch
from torch import Tensor

from gpu_worker.checkpoint.weights import Weights
from gpu_worker.kernels.quantized import SUPER_BLOCK, Form, QuantizedMatrix, count_groups
from gpu_worker.quantization.cutting import take_rows
from gpu_worker.quantization.format import Format, StoredMatrix

_TYPICAL_VALUES = {"fp4": 3.0, "fp8": 100.0}  # the root mean square over all codes
_FP8_NAN = 0x7F


def random_matrix(
    form: Form, outputs: int, inputs: int, generator: torch.Generator
) -> QuantizedMatrix:
    """It uses every code, no two scales are equal, and a product is about as large as its input."""
    device, groups = generator.device, count_groups(inputs, form.group)

    def whole(low: int, high: int, columns: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        shape = (outputs, columns)
        return torch.randint(low, high, shape, generator=generator, device=device, dtype=dtype)

    def about(size: float, columns: int, dtype: torch.dtype) -> Tensor:
        spread = torch.rand(
            outputs, columns, generator=generator, dtype=torch.float32, device=device
        )
        return ((spread + 0.5) * size).to(dtype)

    levels = 1 << form.bits
    codes = whole(0, levels, inputs)
    if form.element == "fp8":
        codes.masked_fill_(codes & _FP8_NAN == _FP8_NAN, 0)
    size = 0.6 * inputs**-0.5 / _TYPICAL_VALUES.get(form.element, levels / 12**0.5)
    tensors = {"codes": codes}
    if form.row_scales:
        tensors["row_scales"], size = about(size / 100, 1, torch.float32)[:, 0], 100
    if form.super_blocks:
        blocks = count_groups(inputs, SUPER_BLOCK)
        # A scale has 6 bits beside an offset, and otherwise 8 with a sign.
        low, high = (0, 64) if form.offsets else (-128, 128)
        tensors["scales"] = whole(low, high, groups, torch.int8)
        tensors["super_scales"] = about(1.7 * size / high, blocks, torch.float16)
        if form.offsets:
            tensors["offsets"] = tensors["scales"] // 4 * 3 + whole(0, 16, groups, torch.int8)
            tensors["super_offsets"] = tensors["super_scales"] * ((1 - levels) / 2)
    else:
        tensors["scales"] = scales = about(size, groups, form.scale_dtype)
        if form.offsets:
            tensors["offsets"] = scales * (about(2, groups, form.scale_dtype) - levels / 2 - 1.5)
    if form.zeros:
        tensors["zeros"] = whole(levels * 3 // 8, levels * 5 // 8, groups)
    return QuantizedMatrix(form=form, **tensors)


class RandomFormat:
    """Another format's forms with no files. Like `DummyWeights`, it is seeded by each name."""

    def __init__(self, like: Format) -> None:
        self.name, self.forms, self.form = like.name, like.forms, like.form
        # A matrix may be read in many pieces.
        self._whole = lru_cache(1)(_seeded)

    def read(self, matrix: StoredMatrix, weights: Weights) -> QuantizedMatrix | None:
        router = matrix.exact and ".layers." in matrix.name
        if router or not (form := self.form(matrix.name)):
            return None
        rows = matrix.rows
        whole = self._whole(form, matrix._replace(rows=range(0)), weights.device)
        return take_rows(whole, slice(rows.start, rows.stop, rows.step))


def _seeded(form: Form, matrix: StoredMatrix, device: torch.device) -> QuantizedMatrix:
    seed = zlib.crc32(f"{matrix.name} {matrix.expert}".encode())
    generator = torch.Generator(device).manual_seed(seed)
    return random_matrix(form, matrix.outputs, matrix.inputs, generator)
