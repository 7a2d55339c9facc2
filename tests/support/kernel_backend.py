"""One implementation of `Ops` on its device, and how near to the reference it must come."""

from dataclasses import dataclass

import torch

from gpu_worker.kernels.ops import Ops

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@dataclass
class Backend:
    name: str
    ops: Ops
    device: str

    def random(self, *shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def assert_close(self, actual, expected):
        tolerance = TOLERANCES[expected.dtype]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    def attention_variants(self):
        """A real GPU gives each program one tile of a small case. Serving does not, so run both."""
        if self.name != "cuda":
            return [self.ops]
        from gpu_worker.kernels.gpu.ops import TritonOps

        return [self.ops, TritonOps(processors=3)]
