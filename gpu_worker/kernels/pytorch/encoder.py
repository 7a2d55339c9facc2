"""`EncoderOps` in PyTorch's own operators, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.encoder import Packing


class TorchEncoderOps:
    def layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return F.layer_norm(x + residual, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        return F.gelu(x, approximate="tanh" if approximate else "none")

    def encoder_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, query_rows: Packing, key_rows: Packing
    ) -> Tensor:
        """Text by text. Only for a GPU has PyTorch a kernel that takes them all at once."""
        parts = (
            each.transpose(0, 1)[None].split_with_sizes(rows.lengths, dim=2)
            for each, rows in ((queries, query_rows), (keys, key_rows), (values, key_rows))
        )
        results = map(F.scaled_dot_product_attention, *parts)
        return torch.cat([result[0].transpose(0, 1) for result in results])
