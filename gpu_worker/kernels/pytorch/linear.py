"""Matrix products on a CPU, over weights that are repacked once, at load.

Decoding reads every weight for a few rows of input, so its speed is that of memory. Checkpoints
come in 16 bits, and FBGEMM can keep them so while it multiplies in float32: half the bytes, the
same result. Other weights go to oneDNN. Both routes are private to PyTorch and absent on some
processors, so each is tried, and `F.linear` is what remains.
"""

import os
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.ops import Linear

# A bfloat16 weight fits float16 unless it is next to zero. Losing this share of a matrix's norm
# there is less than a float32 dot product loses to its own rounding.
NEGLIGIBLE = 2**-22
_CHECKED_AT_ONCE = 2**20  # elements; keeps the check's temporaries small


def prepare_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    weight = weight.detach().contiguous()
    # oneDNN accepts a 16-bit type only if the processor can compute in it, so it goes first there.
    routes = (
        (half_packed, onednn_packed)
        if weight.dtype == torch.float32
        else (onednn_packed, half_packed)
    )
    for route in routes if weight.numel() else ():
        with suppress(AttributeError, RuntimeError):
            if (linear := route(weight, bias)) is not None:
                return linear
    return partial(F.linear, weight=weight, bias=bias)


def half_packed(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """Float16 storage and float32 arithmetic, or None if float16 would change the weights."""
    if not _fits_float16(weight):
        return None
    wide_bias = None if bias is None else bias.float()
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), wide_bias)
    multiply, dtype = torch.ops.quantized.linear_dynamic_fp16.default, weight.dtype
    if dtype == torch.float32:
        return lambda x: multiply(x, packed)
    return lambda x: multiply(x.float(), packed).to(dtype)


def onednn_packed(weight: Tensor, bias: Tensor | None) -> Linear:
    # oneDNN and PyTorch each keep a kernel for every number of rows that they have seen. Their
    # default of 1,024 comes to 650 MiB. Both read this when they make their first.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _fits_float16(weight: Tensor) -> bool:
    for part in weight.view(-1).chunk(1 + weight.numel() // _CHECKED_AT_ONCE):
        wide = part.float()
        if not torch.dist(wide, wide.half().float()) <= NEGLIGIBLE * torch.linalg.norm(wide):
            return False
    return True
