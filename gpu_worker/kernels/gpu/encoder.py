"""Attention within packed texts (varlen), by the kernels behind PyTorch's jagged tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.encoder import Packing

HEAD_MULTIPLE = 8  # both kernels load 16 bytes at a time


def encoder_attention(
    queries: Tensor, keys: Tensor, values: Tensor, query_rows: Packing, key_rows: Packing
) -> Tensor:
    head_dim = queries.shape[2]
    operands, scale = [queries, keys, values], head_dim**-0.5
    if padding := -head_dim % HEAD_MULTIPLE:
        operands = [F.pad(each, (0, padding)) for each in operands]
    rows = query_rows.starts, key_rows.starts, max(query_rows.lengths), max(key_rows.lengths)
    if queries.dtype == torch.float32:  # which flash attention does not take
        out: Tensor = torch.ops.aten._efficient_attention_forward(
            *(each[None] for each in operands), None, *rows, 0.0, 0, scale=scale
        )[0][0]
    else:
        out = torch.ops.aten._flash_attention_forward(
            *operands, *rows, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=scale
        )[0]
    return out[..., :head_dim]
