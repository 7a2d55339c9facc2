"""A GGUF file as `Weights`."""

from collections.abc import Collection

import gguf
import torch
from torch import Tensor

from gpu_worker.checkpoint.gguf.tensors import GGUFTensors, View
from gpu_worker.checkpoint.weights import Shape, Weights
from octavo_core.errors import StartupError

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GGUFWeights(Weights):
    def __init__(self, tensors: GGUFTensors, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._tensors = tensors

    @property
    def names(self) -> Collection[str]:
        return self._tensors.views.keys()

    def shape(self, name: str) -> Shape:
        return self._tensors.views[name].shape

    def _view(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        view = find_view(self._tensors, name, shape)
        index += (slice(None),) * 2
        rows = range(view.rows)[index[view.stacked]]
        experts = range(shape[0])[index[0]] if view.stacked else range(1)
        if view.stacked:
            values = torch.stack([self._floats(view, rows, expert) for expert in experts])
        else:
            values = self._floats(view, rows, 0)
        if view.columns is not None:
            values = values[..., torch.from_numpy(view.columns)]
        if view.restore:
            values = view.restore(values)
        read = 1 + view.stacked
        return values[(slice(None),) * read + index[read : len(shape)]]

    def _floats(self, view: View, rows: range, expert: int) -> Tensor:
        """Matrices stay packed, through `GGUFFormat`. What else is quantised is widened here."""
        data = view.read(self._tensors.file, rows, expert)
        if dtype := _FLOATS.get(view.type.name):
            values = torch.from_numpy(data).view(dtype)
        elif len(view.shape) < 2 + view.stacked:
            raise StartupError(f"{view.parts[0].name} must be floats, and is {view.type.name}.")
        else:
            values = torch.from_numpy(gguf.dequantize(data, view.type))
        return values.reshape(len(rows), *view.shape[1 + view.stacked :])


def find_view(tensors: GGUFTensors, name: str, shape: Shape) -> View:
    if not (view := tensors.views.get(name)):
        raise StartupError(f"{tensors.file.path} lacks the tensor that would be {name}.")
    if view.shape != shape:
        raise StartupError(
            f"{view.parts[0].name} gives {name} the shape {list(view.shape)}, but the GGUF file's "
            f"keys call for {list(shape)}."
        )
    return view
