"""Linear layers and experts over packed weights. `csrc/matmul.h` describes the layout."""

from typing import Any

import torch
from torch import Tensor

from gpu_worker.kernels.moe import Clamp, ExpertOptions
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.structs import (
    ACTIVATIONS,
    DTYPES,
    Fields,
    fill,
    has_dense_rows,
)


def as_rows(x: Tensor) -> Tensor:
    """[rows, everything else], copied only if a row's elements are not consecutive."""
    x = x.flatten(1)
    return x if has_dense_rows(x) else x.contiguous()


def pack(launcher: Launcher, weight: Tensor) -> Fields:
    """A `PackedWeight` of floats."""
    weight = as_rows(weight)
    outputs, inputs = weight.shape
    packed: dict[str, Any] = {"panels": None, "outputs": outputs, "inputs": inputs}
    packed |= {"storage": DTYPES.index(_narrowest(launcher, weight)), "scales": None, "form": None}
    panels = {"panels": launcher.allocate_panels(packed)}
    launcher.launch("pack", outputs, weight=weight, packed=packed | panels)
    return packed | panels


def _narrowest(launcher: Launcher, weight: Tensor) -> torch.dtype:
    """Float32 weights mostly come from a 16-bit checkpoint, and half the bytes load faster."""
    if weight.dtype != torch.float32:
        return weight.dtype
    inexact = torch.zeros(1, dtype=torch.int32)
    launcher.launch("check_storage", len(weight), weight=weight, inexact=inexact)
    exact = [dtype for code, dtype in enumerate(DTYPES) if not int(inexact) >> code & 1]
    return min(exact, key=lambda dtype: dtype.itemsize)


def weight_table(weights: list[Fields], panels: list[Tensor]) -> Tensor:
    """A C array of `PackedWeight`. What it points to is added to `panels`."""
    structs = [bytes(fill("PackedWeight", each, panels)) for each in weights]
    return torch.tensor(list(b"".join(structs)), dtype=torch.uint8)


class PackedLinear:
    def __init__(
        self, launcher: Launcher, weight: Fields, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.weight = weight
        self._launcher = launcher
        self._bias = _wide(bias)
        self._dtype = dtype

    def __call__(self, x: Tensor, /) -> Tensor:
        _require_inputs(x, self.weight["inputs"])
        out = self._launcher.empty(len(x), self.weight["outputs"], self._dtype)
        self._launcher.launch(
            "linear", len(x), x=as_rows(x), weight=self.weight, bias=self._bias, out=out
        )
        return out


class JoinedLinear:
    """Weights that take the same `inputs`, with their outputs side by side."""

    def __init__(
        self,
        launcher: Launcher,
        weights: list[Fields],
        inputs: int,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self.weights = weights  # kept alive, for the table holds only their addresses
        self._launcher = launcher
        self._shape = inputs, sum(weight["outputs"] for weight in weights)
        self._dtype = dtype
        table = weight_table(weights, [])
        self._fields = {"weights": table, "count": len(weights), "bias": _wide(bias)}

    def __call__(self, x: Tensor, /) -> Tensor:
        inputs, outputs = self._shape
        _require_inputs(x, inputs)
        out = self._launcher.empty(len(x), outputs, self._dtype)
        self._launcher.launch("joined_linear", len(x), x=as_rows(x), out=out, **self._fields)
        return out


class PackedExperts:
    def __init__(
        self,
        launcher: Launcher,
        gate_up: list[Fields],
        down: list[Fields],
        first: int,
        options: ExpertOptions,
    ) -> None:
        self._launcher = launcher
        self._panels: list[Tensor] = []  # kept alive, for the tables hold only their addresses
        self._weights = {"first": first, "count": len(down), **_option_fields(options)}
        self._tables = {
            "gate_up": weight_table(gate_up, self._panels),
            "down": weight_table(down, self._panels),
        }

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, /) -> Tensor:
        out = self._launcher.empty(len(x), x.shape[1], x.dtype)
        self._launcher.launch(
            "experts",
            len(x),
            x=as_rows(x),
            ids=ids.int().contiguous(),
            weights=weights.float().contiguous(),
            top_k=ids.shape[1],
            out=out,
            **self._weights,
            **self._tables,
        )
        return out


def _option_fields(options: ExpertOptions) -> Fields:
    kind = options.activation
    if isinstance(kind, Clamp):
        activation = {"activation": 0, "alpha": kind.alpha, "limit": kind.limit}
    else:
        activation = {"activation": ACTIVATIONS.index(kind), "alpha": 0, "limit": 0}
    biases = {"gate_up_bias": options.gate_up_bias, "down_bias": options.down_bias}
    return activation | {name: _wide(bias) for name, bias in biases.items()}


def _wide(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float().contiguous()


def _require_inputs(x: Tensor, inputs: int) -> None:
    if x.shape[1:] != (inputs,):
        raise ValueError(f"This layer takes [tokens, {inputs}], not {list(x.shape)}")
