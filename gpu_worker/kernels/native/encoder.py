"""`EncoderOps` on a CPU. The norm and GELU work in place, while their input is in the cache."""

import torch
from torch import Tensor

from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.linear import as_rows


class NativeEncoderOps:
    launcher: Launcher

    def layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        self.launcher.launch(
            "layer_norm", len(x), x=x, residual=residual, weight=weight, bias=bias, eps=eps
        )
        return x

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        self.launcher.launch("gelu", len(x), x=x, approximate=approximate)
        return x

    def encoder_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, query_rows: Packing, key_rows: Packing
    ) -> Tensor:
        rows, heads, head_dim = queries.shape
        out = self.launcher.empty(rows, heads * head_dim, queries.dtype)
        self.launcher.launch(
            "encoder_attention",
            rows,
            queries=as_rows(queries),
            keys=as_rows(keys),
            values=as_rows(values),
            heads=heads,
            query_starts=query_rows.starts,
            key_starts=key_rows.starts,
            out=out,
        )
        return torch.unflatten(out, 1, (heads, head_dim))
