"""The choices that a model's shapes leave open on a GPU, and the cases that each is timed on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gpu_worker.checkpoint.config import HeadShape
from gpu_worker.kernels.delta_net import DeltaNetShape
from gpu_worker.kernels.gpu.attention import PREFILL_BACKENDS, backend_choice
from gpu_worker.kernels.gpu.choices import Choice
from gpu_worker.kernels.gpu.decode import decode_choice
from gpu_worker.kernels.gpu.delta_net import chunked_choice
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.latent_attention import latent_decode_choice, latent_prefill_choice
from gpu_worker.kernels.gpu.linear import BATCHES, Matrix, fused_choice, product_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.prefill import prefill_choice
from gpu_worker.kernels.gpu.quantized_linear import TILED_TOKENS, Product, way_choice
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.ops import AttentionSpec, Ops
from gpu_worker.kernels.quantized import Form
from gpu_worker.selfcheck import linear_cases
from gpu_worker.selfcheck.attention_cases import Requests, attention_case
from gpu_worker.selfcheck.case import Case, Inputs
from gpu_worker.selfcheck.delta_net_cases import delta_net_case, delta_net_shapes, long_prompt
from gpu_worker.selfcheck.latent_cases import latent_case
from gpu_worker.selfcheck.quantized_cases import GPU_TOKENS
from gpu_worker.selfcheck.shapes import AttentionShape, LatentShape, LinearShape

DECODES: dict[str, Requests] = {
    "one stream": [(1, 1000)],
    "64 streams": [(1, 700 + 10 * index) for index in range(64)],
    "a long context among 63 short": [(1, 100)] * 63 + [(1, 16_000)],
}
PROMPT_TOKENS = 2048
CHAIN_WEIGHTS, MAX_CHAIN = 2**28, 8  # of the products that are timed in a row
CHUNKS: dict[str, Requests] = {"a long prompt": [(4096, 4096)], "short chunks": [(250, 600)] * 8}


class Trial(NamedTuple):
    kernel: Kernel
    choice: Choice[Any]
    cases: Callable[[], list[Case]]  # made only if they are needed
    chain: int = 1  # how many of each case, with inputs of their own, are timed in a row


def trials(ops: TritonOps, inputs: Inputs) -> Iterator[Trial]:
    """In order: each is timed with the earlier choices made."""
    for shape in inputs.shapes.of(LinearShape):
        if not shape.replicated:  # each rank times its own card, so they may choose differently
            yield from _product_trials(ops, inputs, shape)
            for form in inputs.shapes.table_forms if shape.wide else inputs.shapes.forms:
                yield from _quantized_trials(ops, inputs, shape, form)
    layers = inputs.shapes.of(AttentionShape)
    for heads in dict.fromkeys(layer.heads for layer in layers):
        plain = any(not (x.sinks or x.spec.softcap) for x in layers if x.heads == heads)
        yield from _attention_trials(ops, inputs, heads, plain)
    for latent in inputs.shapes.of(LatentShape):
        yield from _latent_trials(ops, inputs, latent)
    for net in delta_net_shapes(inputs):
        # The library's products would round float32 to TF32.
        if (dtype := inputs.shapes.dtype).itemsize == 2:
            cases = partial(_long_prompt_cases, ops, inputs, net)
            yield Trial(Kernel.DELTA_NET, chunked_choice(net, dtype), cases)


def _long_prompt_cases(ops: Ops, inputs: Inputs, net: DeltaNetShape) -> list[Case]:
    return [delta_net_case(ops, inputs, net, "a long prompt", long_prompt(1000, net.lag))]


def _product_trials(ops: TritonOps, inputs: Inputs, shape: LinearShape) -> Iterator[Trial]:
    matrix = Matrix(shape.outputs, shape.inputs, inputs.shapes.dtype, ops.choices.capability)
    for most, tokens in zip(BATCHES, linear_cases.BATCH_TOKENS, strict=True):
        choice = product_choice(matrix, most)
        if shape.normed:
            choice = fused_choice(matrix, most, shape.gated)
        cases = partial(_product_cases, ops, inputs, shape, None, tokens, shape.normed)
        yield Trial(Kernel.LINEAR, choice, cases, _chain(shape, tokens))


def _product_cases(
    ops: Ops, inputs: Inputs, shape: LinearShape, form: Form | None, tokens: int, normed: bool
) -> list[Case]:
    product = linear_cases.ProductCases(ops, inputs, shape, form)
    return [product.after_norm(tokens) if normed else product.alone(tokens)]


def _chain(shape: LinearShape, tokens: int) -> int:
    """Products of one size in a row, as in a step: a short one alone would time only its launch."""
    length = CHAIN_WEIGHTS // (shape.outputs * shape.inputs) if tokens < PROMPT_TOKENS else 1
    return min(max(length, 1), MAX_CHAIN)


def _quantized_trials(
    ops: TritonOps, inputs: Inputs, shape: LinearShape, form: Form
) -> Iterator[Trial]:
    sizes = (shape.outputs, shape.inputs, inputs.shapes.dtype, shape.wide)
    product = Product(form, *sizes, ops.choices.capability)
    for most, tokens in zip((*TILED_TOKENS, None), (*GPU_TOKENS[:-1], PROMPT_TOKENS), strict=True):
        normed = shape.normed and tokens == 1
        cases = partial(_product_cases, ops, inputs, shape, form, tokens, normed)
        choice = way_choice(product, most)
        yield Trial(Kernel.QUANTIZED_LINEAR, choice, cases, _chain(shape, tokens))


def _attention_trials(ops: Ops, inputs: Inputs, sizes: HeadShape, plain: bool) -> Iterator[Trial]:
    """Unless some layer is `plain`, with no sinks and no cap, no other backend would be used."""
    shapes, shape = inputs.shapes, AttentionShape(sizes, AttentionSpec(sizes.head_dim**-0.5))
    group = sizes.heads // sizes.kv_heads
    heads = Heads(
        sizes.kv_heads, group, sizes.head_dim, shapes.block_size, shapes.dtype, shapes.kv_dtype
    )

    def decoding() -> list[Case]:
        return [
            attention_case(ops, inputs, name, shape, each, []) for name, each in DECODES.items()
        ]

    def prefill(chunks: dict[str, Requests]) -> list[Case]:
        return [attention_case(ops, inputs, name, shape, [], each) for name, each in chunks.items()]

    yield Trial(Kernel.ATTENTION, decode_choice(heads), decoding)
    yield Trial(Kernel.ATTENTION, prefill_choice(heads), partial(prefill, CHUNKS))
    # Each backend has to beat those that would otherwise take its chunks, which come after it.
    for backend in reversed(PREFILL_BACKENDS):
        if plain and backend.supports(heads):
            prompts: dict[str, Requests] = {f"{n} tokens": [(n, n)] for n in backend.timed_at}
            yield Trial(Kernel.ATTENTION, backend_choice(backend, heads), partial(prefill, prompts))


def _latent_trials(ops: Ops, inputs: Inputs, shape: LatentShape) -> Iterator[Trial]:
    shapes = inputs.shapes
    heads = Heads(
        1, shape.heads, shape.latent_dim, shapes.block_size, shapes.dtype, shapes.kv_dtype
    )

    def decoding() -> list[Case]:
        return [latent_case(ops, inputs, name, shape, each, []) for name, each in DECODES.items()]

    def prefill() -> list[Case]:
        return [latent_case(ops, inputs, "a chunk after a prefix", shape, [], [(512, 2048)])]

    yield Trial(Kernel.LATENT_ATTENTION, latent_decode_choice(heads), decoding)
    yield Trial(Kernel.LATENT_ATTENTION, latent_prefill_choice(heads), prefill)
