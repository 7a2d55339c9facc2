"""The norm ahead of a mixer or an MLP, put off so that their first product can take it in."""

from torch import Tensor

from gpu_worker.kernels.ops import Activation, FusedLinear, Ops


class NormedInput:
    """The RMS norm of the residual stream, `x + residual`. Nothing is computed until it is read.

    `x` is the output of the block before, already summed over the ranks. Whichever kernel reads
    the norm also adds that to the stream, so no all-reduce ever stands in the way of fusing.
    """

    def __init__(
        self, ops: Ops, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> None:
        self._ops, self._weight, self._eps = ops, weight, eps
        self._x, self._residual = x, residual
        self._normed: Tensor | None = None

    def tensor(self) -> Tensor:
        """[tokens, hidden], from a kernel of its own."""
        if self._normed is None:
            self._normed, total = self._ops.rms_norm(
                self._x, self._weight, self._eps, self._residual
            )
            self._x, self._residual = total, None
        return self._normed

    def fuses_into(self, product: FusedLinear, gated: bool) -> bool:
        return self._normed is None and product.fuses(self._x.shape[0], gated)

    def through(self, product: FusedLinear, activation: Activation | None) -> Tensor:
        out, total = product.after_norm(
            self._x, self._weight, self._eps, self._residual, activation
        )
        self._x, self._residual = total, None
        return out

    def stream(self) -> Tensor:
        """`x + residual`, which costs nothing once the norm has been read."""
        return self._x if self._residual is None else self._ops.add(self._x, self._residual)
