"""Cases for the products, alone and with the neighbours that they take in."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import FusedLinear, Ops
from gpu_worker.kernels.quantized import Form
from gpu_worker.quantization.cutting import take_rows
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.shapes import LinearShape

# A large matrix repeats this many rows. That keeps the reference quick, and since no tile's size is
# a multiple of it, a misplaced tile still shows.
DISTINCT_ROWS = 251
BATCH_TOKENS = (1, 13, 61, 125, 250, 4000)  # one for each kernel that a GPU may choose
EPS = 1e-5


def linear_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    for shape in inputs.shapes.of(LinearShape):
        cases = ProductCases(ops, inputs, shape)
        yield from map(cases.alone, inputs.token_counts)
        for tokens in filter(cases.fuses, BATCH_TOKENS):
            yield cases.after_norm(tokens)
            yield cases.after_norm(tokens, with_residual=False)
    if inputs.shapes.hidden_size:
        yield from _table_cases(ops, inputs)


def _table_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    weight, dtype = inputs.weight(DISTINCT_ROWS, inputs.shapes.hidden_size), inputs.shapes.dtype
    table = ops.prepare_table(weight, dtype)
    ids, x = inputs.shuffled(DISTINCT_ROWS + 9).int(), inputs.normal(3, weight.shape[1])
    yield Case("a shard of a table", partial(table.embed, ids, 4), reference.embed(weight, ids, 4))
    yield Case("a tied head", partial(table.project, x), reference.linear(x, weight).float())


class ProductCases:
    """Those of one weight matrix, of floats or in a quantised `form`."""

    def __init__(
        self, ops: Ops, inputs: Inputs, shape: LinearShape, form: Form | None = None
    ) -> None:
        self._ops, self._inputs, self._shape, self._form = ops, inputs, shape, form
        parts = 2 if shape.gated else 1  # the gates repeat, and then the ups
        self._weight = inputs.weight(parts * DISTINCT_ROWS, shape.inputs)
        if shape.float32:
            self._weight = inputs.normal(*self._weight.shape, dtype=torch.float32)
        self._bias = inputs.normal(parts * DISTINCT_ROWS) if shape.bias else None
        self._repeats = torch.arange(shape.outputs // parts, device=inputs.device) % DISTINCT_ROWS
        self._rows = torch.cat([self._repeats + part * DISTINCT_ROWS for part in range(parts)])
        bias = None if self._bias is None else self._bias[self._rows]
        if form is None:
            self._product = ops.prepare_linear(self._weight[self._rows], bias, shape.wide)
        else:
            matrix, dtype = inputs.quantized(form, *self._weight.shape), inputs.shapes.dtype
            self._weight, whole = matrix.dequantize().to(dtype), take_rows(matrix, self._rows)
            self._product = ops.prepare_quantized_linear([whole], dtype, bias, shape.wide)

    def fuses(self, tokens: int) -> bool:
        shape, product = self._shape, self._product
        return (
            shape.normed and isinstance(product, FusedLinear) and product.fuses(tokens, shape.gated)
        )

    def alone(self, tokens: int) -> Case:
        draw = self._inputs.unroundable if self._form else self._inputs.normal
        x = draw(tokens, self._shape.inputs)
        expected = reference.linear(x, self._weight, self._bias)[:, self._rows]
        return Case(
            self._name(tokens),
            partial(self._product, x),
            expected.float() if self._shape.wide else expected,
            operations=2 * tokens * self._shape.outputs * self._shape.inputs,
        )

    def after_norm(self, tokens: int, with_residual: bool = True) -> Case:
        """As a layer runs it: in one kernel if the product fuses when it is called, else apart."""
        shape, ops, product, normal = self._shape, self._ops, self._product, self._inputs.normal
        # Far from a mean square of 1, so that a norm which is left out shows.
        x, weight = normal(tokens, shape.inputs, std=3), self._inputs.norm_weight(shape.inputs)
        residual = normal(tokens, shape.inputs, std=3) if with_residual else None

        def run() -> tuple[Tensor, Tensor]:
            if isinstance(product, FusedLinear) and product.fuses(tokens, shape.gated):
                return product.after_norm(x, weight, EPS, residual, shape.activation)
            normed, total = ops.rms_norm(x, weight, EPS, residual)
            if shape.activation is None:
                return product(normed), total
            gate, up = product(normed).chunk(2, dim=1)
            return ops.act_and_mul(gate, up, shape.activation), total

        out, total = reference.linear_after_norm(
            x, weight, EPS, residual, shape.activation, self._weight, self._bias
        )
        return Case(
            f"{self._name(tokens)}, after {'an add and ' if with_residual else ''}a norm",
            run,
            (out[:, self._repeats], total),
            operations=2 * tokens * shape.outputs * shape.inputs,
        )

    def _name(self, tokens: int) -> str:
        name = f"{self._shape.name}, {self._form}" if self._form else self._shape.name
        return f"{name}, {tokens} x {self._shape.inputs} x {self._shape.outputs}"
