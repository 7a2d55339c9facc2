"""An embedding in the layout of a linear layer, which its tied head multiplies as it lies."""

import torch
from torch import Tensor

from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import PackedLinear
from gpu_worker.kernels.native.structs import Fields


class PackedTable:
    def __init__(self, launcher: Launcher, weight: Fields, dtype: torch.dtype) -> None:
        self._launcher, self._weight, self._dtype = launcher, weight, dtype
        self.project = PackedLinear(launcher, weight, None, torch.float32)

    def embed(self, token_ids: Tensor, first: int | None = None) -> Tensor:
        out = self._launcher.empty(len(token_ids), self._weight["inputs"], self._dtype)
        fields = {"table": self._weight, "first": first or 0, "ids": token_ids.int()}
        self._launcher.launch("look_up", len(out), out=out, **fields)
        return out
