"""The FP8 KV cache: keys and values in one byte each.

A byte is a small float. E4M3 has three bits of fraction and reaches 448; E5M2 has two and reaches
57,344. Each KV head has one scale for its keys and one for its values, and an element stands for
its byte times that scale. The scales are fixed, so a token's bytes depend on no other token.

The fast kernels multiply the bytes as they are. They apply the keys' scale to the scores, and the
values' to the result.
"""

import torch
from torch import Tensor

FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def narrow(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest value. One beyond the range becomes the largest, and NaN stays NaN."""
    largest = torch.finfo(dtype).max
    return (x.float() / scales).clamp_(-largest, largest).to(dtype)


def widen(stored: Tensor, scales: Tensor) -> Tensor:
    return stored.float().mul_(scales)
