"""The structs of `csrc/kernels.h` as ctypes, read from that file and filled from tensors."""

import ctypes
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_worker.kernels.native.build import SOURCES

# A field's value is a number, a tensor, the fields of a nested struct, or None for NULL.
Fields = Mapping[str, Any]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the header's enum
INT8 = len(DTYPES)
FLOAT8 = {torch.float8_e4m3fn: INT8 + 1, torch.float8_e5m2: INT8 + 2}
ACTIVATIONS = ("silu", "gelu_tanh", "sigmoid")  # likewise
ELEMENTS = (None, "int4", "int5", "int6", "int8", "fp4", "fp8")  # likewise
_NUMBERS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
_POINTEES = {"float": torch.float32, "int32_t": torch.int32, "int64_t": torch.int64}


@functools.cache
def _header() -> str:
    return re.sub(r"//.*|\bconst ", "", (SOURCES / "kernels.h").read_text())


@functools.cache
def _declarations(struct: str) -> dict[str, tuple[str, bool]]:
    """Each field's type, and whether it is a pointer to that type."""
    [body] = re.findall(rf"typedef struct {{([^}}]*)}} {struct};", _header())
    fields = re.findall(r"(\w+) (\*?)(\w+);", body)
    return {name: (kind, bool(star)) for kind, star, name in fields}


@functools.cache
def struct_type(struct: str) -> type[ctypes.Structure]:
    fields = [
        (name, ctypes.c_void_p if pointer else _NUMBERS.get(kind) or struct_type(kind))
        for name, (kind, pointer) in _declarations(struct).items()
    ]
    return type(struct, (ctypes.Structure,), {"_fields_": fields})


@functools.cache
def arguments_of(kernel: str) -> str:
    [struct] = re.findall(rf"void {kernel}\((\w+) \*", _header())
    return str(struct)


def fill(struct: str, fields: Fields, used: list[Tensor]) -> ctypes.Structure:
    """Every field must be given. The tensors that the struct points into are added to `used`."""
    declarations = _declarations(struct)
    if fields.keys() != declarations.keys():
        raise TypeError(f"{struct} takes {list(declarations)}, not {list(fields)}")
    values = [_convert(fields[name], *declared, used) for name, declared in declarations.items()]
    return struct_type(struct)(*values)


def _convert(value: Any, kind: str, pointer: bool, used: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        used.append(value)
        return _address(value, kind) if pointer else _matrix(value)
    if pointer or kind in _NUMBERS:
        return value
    return struct_type(kind)() if value is None else fill(kind, value, used)


def _address(tensor: Tensor, kind: str) -> int:
    if kind in _POINTEES and (tensor.dtype != _POINTEES[kind] or not has_dense_rows(tensor)):
        raise TypeError(f"Expected consecutive {kind}, not {tensor.dtype} by {tensor.stride()}")
    return tensor.data_ptr()


def _matrix(tensor: Tensor) -> ctypes.Structure:
    """A vector becomes a matrix of one row."""
    if tensor.ndim > 2 or not has_dense_rows(tensor):
        raise TypeError(f"Expected rows of consecutive elements, not strides {tensor.stride()}")
    dtype = DTYPES.index(tensor.dtype)
    return struct_type("Matrix")(tensor.data_ptr(), dtype, tensor.shape[-1], tensor.stride(0))


def has_dense_rows(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] <= 1 or not tensor.numel()
