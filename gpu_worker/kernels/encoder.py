"""The operations that only an encoder needs. Its texts lie end to end, and it keeps no cache."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Packing(NamedTuple):
    """Which rows of a tensor belong to each text. Every text has some."""

    starts: Tensor  # [texts + 1] int32
    lengths: tuple[int, ...]  # the same, on the host


class EncoderOps(Protocol):
    def layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """The norm of `x + residual`, both [tokens, hidden]. `x` may be overwritten."""

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        """By the error function, or else by tanh. `x` is [tokens, width] and may be overwritten."""

    def encoder_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, query_rows: Packing, key_rows: Packing
    ) -> Tensor:
        """Each text's queries attend to all of its keys, with scores scaled by head_dim ** -0.5.

        All are [rows, heads, head_dim], and rows may lie apart. A text may have fewer queries than
        keys. The result is shaped as the queries are.
        """
