"""Cases for the quantised products: each of the model's forms, at each of its shapes.

A kernel may round its activations to 8 bits. Most cases therefore use inputs that no such rounding
changes, and are held to the usual tolerance. The others allow for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gpu_worker.kernels.moe import ExpertOptions
from gpu_worker.kernels.ops import Experts, Ops
from gpu_worker.kernels.quantized import Form, Part, QuantizedMatrix
from gpu_worker.quantization.cutting import take_inputs, take_rows
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.expert_cases import DISTINCT_EXPERTS, product_cases
from gpu_worker.selfcheck.linear_cases import DISTINCT_ROWS, ProductCases
from gpu_worker.selfcheck.shapes import LinearShape

GPU_TOKENS = (1, 13, 61, 200, 300)  # one for each way that a GPU may choose


def quantized_linear_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    shapes = inputs.shapes
    layers = [shape for shape in shapes.of(LinearShape) if not (shape.replicated or shape.wide)]
    for form, shape in product(shapes.forms, layers):
        matrix = inputs.quantized(form, DISTINCT_ROWS, shape.inputs)
        yield from _product_cases(ops, inputs, shape, str(form), [(matrix, matrix.dequantize())])
        if shape.normed and inputs.device.type == "cuda":  # where it may be one kernel
            yield ProductCases(ops, inputs, shape, form).after_norm(1)
    if shapes.forms:
        shape = layers[0]
        floats = inputs.weight(DISTINCT_ROWS, shape.inputs)
        parts = [*(_shard(inputs, form, shape.inputs) for form in shapes.forms), (floats, floats)]
        yield from _product_cases(ops, inputs, shape, "cut groups beside floats", parts)
    for form, shape in product(shapes.table_forms, shapes.of(LinearShape)):
        if shape.name == "head":
            yield from _table_cases(ops, inputs, shape, form)


def quantized_expert_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    if moe := inputs.shapes.moe:
        for form in inputs.shapes.forms:
            sizes = inputs.shapes.hidden_size, moe.intermediate_size
            yield from _expert_cases(ops, inputs, form, *sizes)


def _product_cases(
    ops: Ops, inputs: Inputs, shape: LinearShape, name: str, pairs: Sequence[tuple[Part, Tensor]]
) -> Iterator[Case]:
    """Each part comes with its weights as floats, and repeats its rows as in `linear_cases`."""
    distinct, widened = zip(*pairs, strict=True)
    runs = _repeats(inputs, shape).tensor_split(len(distinct))
    parts = [
        part[rows] if isinstance(part, Tensor) else take_rows(part, rows)
        for part, rows in zip(distinct, runs, strict=True)
    ]
    bias = inputs.normal(shape.outputs) if shape.bias else None
    linear = ops.prepare_quantized_linear(parts, inputs.shapes.dtype, bias, False)
    forms = [part.form for part in distinct if isinstance(part, QuantizedMatrix)]
    for x, slack in _activations(inputs, shape.inputs, forms):
        outs = [x.float() @ weight.float().T for weight in widened]
        expected = torch.cat([out[:, rows] for out, rows in zip(outs, runs, strict=True)], dim=1)
        yield Case(
            f"{shape.name}, {name}, {len(x)} x {shape.inputs} x {shape.outputs}",
            partial(linear, x),
            (expected if bias is None else expected + bias).to(x.dtype),
            operations=2 * len(x) * shape.outputs * shape.inputs,
            slack=slack,
        )


def _table_cases(ops: Ops, inputs: Inputs, shape: LinearShape, form: Form) -> Iterator[Case]:
    distinct, rows = inputs.quantized(form, DISTINCT_ROWS, shape.inputs), _repeats(inputs, shape)
    weight, dtype = distinct.dequantize(), inputs.shapes.dtype
    table = ops.prepare_quantized_table(take_rows(distinct, rows), dtype)
    ids = inputs.shuffled(shape.outputs)[:29].int()
    yield Case(f"look-up, {form}", partial(table.embed, ids), weight[rows[ids]].to(dtype))
    for x, slack in _activations(inputs, shape.inputs, [form]):
        expected = (x.float() @ weight.T)[:, rows]
        name = f"head, {form}, {len(x)} x {shape.inputs} x {shape.outputs}"
        work = 2 * len(x) * shape.outputs * shape.inputs
        yield Case(name, partial(table.project, x), expected, operations=work, slack=slack)


def _expert_cases(ops: Ops, inputs: Inputs, form: Form, hidden: int, width: int) -> Iterator[Case]:
    distinct = [
        (inputs.quantized(form, 2 * width, hidden), inputs.quantized(form, hidden, width))
        for _ in range(DISTINCT_EXPERTS)
    ]

    def prepare(kinds: Tensor, options: ExpertOptions) -> Experts:
        each = (distinct[kind] for kind in kinds.tolist())
        return ops.prepare_quantized_experts(each, len(kinds), inputs.shapes.dtype, 0, options)

    gate_up, down = (
        torch.stack([matrix.dequantize() for matrix in matrices]).to(inputs.shapes.dtype)
        for matrices in zip(*distinct, strict=True)
    )
    # Activations are rounded twice, and the first error goes through both a gate and an up.
    for case in product_cases(inputs, gate_up, down, prepare):
        yield replace(case, name=f"{form}, {case.name}", slack=2.5 * _slack([form]))


def _shard(inputs: Inputs, form: Form, width: int) -> tuple[Part, Tensor]:
    """It begins and ends inside a group."""
    whole = inputs.quantized(form, DISTINCT_ROWS, width + 40)
    return take_inputs(whole, range(24, width + 24)), whole.dequantize()[:, 24 : width + 24]


def _repeats(inputs: Inputs, shape: LinearShape) -> Tensor:
    return torch.arange(shape.outputs, device=inputs.device) % DISTINCT_ROWS


def _activations(inputs: Inputs, width: int, forms: list[Form]) -> Iterator[tuple[Tensor, float]]:
    """With the slack that each needs."""
    for tokens in GPU_TOKENS if inputs.device.type == "cuda" else inputs.token_counts:
        yield inputs.unroundable(tokens, width), 0.0
    yield inputs.normal(5, width), _slack(forms)


def _slack(forms: list[Form]) -> float:
    """Twice the error that normal activations get from FP8, or from int8 with one scale a token."""
    return 0.06 if any(form.rounds_inputs and form.element != "int8" for form in forms) else 0.02
