"""Linear layers, each holding its rank's shard of the weights.

Attention and the MLP are split the same way. The first product is cut by its outputs and the
second by its inputs, so what lies between them never leaves the rank, and one all-reduce follows.
"""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import Activation, FusedLinear
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.norm import NormedInput
from gpu_worker.quantization.method import LinearSpec, Projection


class LinearLayer:
    """A named product. It is shown the batch, so that an adapter can tell the requests apart."""

    def __init__(self, build: LayerBuilder, spec: LinearSpec) -> None:
        self.spec = spec
        self._product = build.linear(spec)
        self._add_lora = build.adapt(spec)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        out = self._product(x)
        return self._add_lora(out, x, batch.adapters) if self._add_lora else out


class ColumnParallelLinear(LinearLayer):
    """This rank's outputs of some projections of the hidden state, as one product."""

    def __init__(
        self,
        build: LayerBuilder,
        name: str,
        parts: Sequence[Projection],
        bias: bool,
        inputs: int | None = None,
    ) -> None:
        width = inputs or build.config.hidden_size
        if build.config.fused_projections:
            parts = _within(name, parts)
        super().__init__(
            build,
            LinearSpec(
                name=name, parts=tuple(parts), inputs=width, columns=range(width), bias=bias
            ),
        )
        # An adapter reads the norm and adds ahead of the activation, so both must then run apart.
        product = None if self._add_lora else self._product
        self._fused = product if isinstance(product, FusedLinear) else None
        self._ops = build.ops

    def after_norm(
        self, x: NormedInput, batch: ForwardBatch, activation: Activation | None = None
    ) -> Tensor:
        """With an `activation` its two parts are a gate and an up, which it multiplies."""
        if self._fused and x.fuses_into(self._fused, activation is not None):
            return x.through(self._fused, activation)
        product = self(x.tensor(), batch)
        if activation is None:
            return product
        gate, up = product.chunk(2, dim=1)
        return self._ops.act_and_mul(gate, up, activation)


class RowParallelLinear(LinearLayer):
    """A projection back to the hidden size, of inputs that are spread over the ranks."""

    def __init__(
        self, build: LayerBuilder, name: str, inputs: int, columns: range, bias: bool
    ) -> None:
        width = build.config.hidden_size
        parts = (Projection(name, width, range(width)),)
        super().__init__(
            build, LinearSpec(name=name, parts=parts, inputs=inputs, columns=columns, bias=bias)
        )
        self._group = build.group

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self._group.all_reduce(super().__call__(x, batch))


def _within(name: str, parts: Sequence[Projection]) -> list[Projection]:
    """The same rows, in one stored matrix that holds the projections end to end."""
    *starts, total = accumulate((part.outputs for part in parts), initial=0)
    return [
        Projection(name, total, range(start + part.rows.start, start + part.rows.stop))
        for start, part in zip(starts, parts, strict=True)
    ]
