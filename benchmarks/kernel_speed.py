"""Time each operation beside a baseline, in one run.

    python benchmarks/kernel_speed.py               # on a GPU if there is one
    python benchmarks/kernel_speed.py --device cpu

A GPU gets Llama-3.1-8B's shapes and Qwen3-30B-A3B's experts in bfloat16; a CPU gets
SmolLM2-135M's and granite-3.1-1b-a400m's in float32. Every call starts with cold caches, as it does
in a model. On a GPU it is replayed from a CUDA graph, so Python's launch time is left out, and the
kernels are those that a worker would choose on that card. What a step works out once for all its
layers is not counted. Bytes are taken to need the time in which a plain sum reads as many.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.distributed.group import Group
from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.moe import PLAIN
from gpu_worker.kernels.ops import AttentionSpec, KVCache, Linear, SamplingMetadata
from gpu_worker.kernels.quantized import Form
from gpu_worker.kernels.select import find_backends
from gpu_worker.quantization.random import random_matrix
from gpu_worker.selfcheck.case import TOLERANCES, worst_error
from gpu_worker.selfcheck.shapes import shapes_of
from gpu_worker.selfcheck.tuning import gpu_seconds, tune
from octavo.bench.presets import SHAPES

BLOCK_SIZE = 16
LONG_AMONG_SHORT = [32 + 3 * index for index in range(63)] + [32_000]  # contexts
LONG_AMONG_SHORT_TARGET = 1.3
FP8 = Form(element="fp8", rounds_inputs=True)
INT4 = Form(element="int4", group=128, scale_dtype=torch.bfloat16)
MXFP4 = Form(element="fp4", group=32, scale_dtype=torch.bfloat16)
Work = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    dtype: torch.dtype
    heads: tuple[int, int, int]  # query heads, KV heads, head size
    prompt: int
    decodes: tuple[tuple[int, int], ...]  # requests, context
    linears: tuple[tuple[int, int, int], ...]  # rows, outputs, inputs
    quantized: tuple[tuple[int, int], ...]  # outputs, inputs
    quantized_rows: tuple[int, ...]
    experts: tuple[int, int, int, int]  # experts, top-k, hidden, width
    expert_tokens: tuple[int, ...]
    logits: tuple[tuple[int, int], ...]  # rows, vocabulary


SIZES = {
    "cuda": Sizes(
        torch.bfloat16,
        heads=(32, 8, 128),
        prompt=4096,
        decodes=((1, 1024), (1, 32_768), (64, 1024), (256, 1024)),
        linears=((1, 6144, 4096), (1, 28_672, 4096), (1, 4096, 14_336), (1, 1024, 2048)),
        quantized=((28_672, 4096), (4096, 14_336)),
        quantized_rows=(1, 16, 64, 256, 4096),
        experts=(128, 8, 2048, 768),
        expert_tokens=(1, 64, 4096),
        logits=((1, 128_256), (256, 128_256)),
    ),
    "cpu": Sizes(
        torch.float32,
        heads=(9, 3, 64),
        prompt=512,
        decodes=((1, 2048), (16, 512)),
        linears=((1, 3072, 576), (16, 3072, 576), (256, 3072, 576)),
        quantized=((3072, 576),),
        quantized_rows=(1, 16, 256),
        experts=(32, 8, 1024, 512),
        expert_tokens=(1, 64),
        logits=((16, 49_152),),
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    work: Work
    baseline_name: str
    baseline: Work
    bytes_read: int = 0  # the least that the work must read, where that is what limits it


class Bench:
    def __init__(self, device: torch.device) -> None:
        backends = find_backends(device)
        self.device, self.sizes, self.ops = device, SIZES[device.type], backends.by_speed[0]
        llama = FAMILIES["llama"](SHAPES["llama8b"] | {"dtype": "bfloat16"})
        shapes = shapes_of(llama, Group.single(), self.sizes.dtype, BLOCK_SIZE)
        if problems := tune(backends, [replace(shapes, forms=(FP8, INT4))], device):
            sys.exit(f"Wrong kernels are not worth timing: {'; '.join(problems.values())}.")
        self.generator = torch.Generator(device).manual_seed(0)
        # More than any cache holds, and on a GPU enough that a launch is no part of reading it.
        self.ballast = torch.zeros(2**28 if device.type == "cuda" else 2**26, device=device)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Values that bfloat16 can hold, as a checkpoint's are."""
        values = torch.randn(shape, device=self.device).mul_(scale)
        return values.bfloat16().to(self.sizes.dtype)

    def seconds(self, work: Work) -> float:
        work()
        if self.device.type == "cuda":
            return gpu_seconds(work, milliseconds=100)
        times = []
        for _ in range(9):
            self.ballast.sum()
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def paged(self, contexts: list[int], length: int) -> tuple[Tensor, KVCache, ForwardBatch]:
        """Requests whose last `length` tokens are computed, over shuffled blocks."""
        (heads, kv_heads, dim), requests = self.sizes.heads, len(contexts)
        needs = [-(-context // BLOCK_SIZE) for context in contexts]
        tables = pad_sequence(
            list(torch.split(torch.randperm(sum(needs)).int(), needs)), batch_first=True
        )
        decodes = requests if length == 1 else 0
        positions = torch.cat([torch.arange(context - length, context) for context in contexts])
        blocks = tables[torch.arange(requests).repeat_interleave(length), positions // BLOCK_SIZE]
        batch = ForwardBatch(
            token_ids=torch.zeros(len(positions), dtype=torch.int32, device=self.device),
            positions=positions.int().to(self.device),
            slot_mapping=(blocks * BLOCK_SIZE + positions % BLOCK_SIZE).to(self.device),
            query_start_loc=torch.arange(requests + 1, device=self.device).int() * length,
            seq_lens=torch.tensor(contexts, dtype=torch.int32, device=self.device),
            block_tables=tables.to(self.device),
            num_decodes=decodes,
            decode_tokens=decodes,
            max_decode_len=1,
            prefill_lens=(length,) * (requests - decodes),
            max_context=max(contexts),
            prefill_contexts=tuple(contexts[decodes:]),
        )
        memory = self.random(sum(needs), 2 * kv_heads * BLOCK_SIZE * dim)
        cache = self.ops.view_cache(memory, BLOCK_SIZE, kv_heads, dim)
        return self.random(requests * length, heads, dim), cache, batch

    def long_among_short(self, bandwidth: float) -> str:
        """One layer's decoding of a batch with one long context, against what its bytes need."""
        queries, cache, batch = self.paged(LONG_AMONG_SHORT, 1)
        arguments = (queries, cache, batch, AttentionSpec(cache.head_dim**-0.5))
        error = worst_error(self.ops.attention(*arguments), reference.attention(*arguments))
        seconds = self.seconds(lambda: self.ops.attention(*arguments))
        per_token = 2 * cache.kv_heads * cache.head_dim * self.sizes.dtype.itemsize
        needed = sum(LONG_AMONG_SHORT) * per_token / bandwidth
        verdict = "met" if seconds <= LONG_AMONG_SHORT_TARGET * needed else "missed"
        if self.device.type != "cuda":
            verdict = "no verdict on a CPU"
        if not error <= TOLERANCES[self.sizes.dtype]:
            verdict = f"no verdict, as the result is wrong by {error:.2g}"
        return (
            f"63 short contexts and one of 32,000 tokens: {seconds * 1e6:.0f} µs, "
            f"{seconds / needed:.2f} times the {needed * 1e6:.0f} µs that their bytes need. "
            f"A GPU's target is {LONG_AMONG_SHORT_TARGET}: {verdict}."
        )

    def attention(self, requests: int, context: int, length: int) -> Case:
        queries, cache, batch = self.paged([context] * requests, length)
        dim = cache.head_dim
        keys, values = self.random(2, requests, cache.kv_heads, context, dim).unbind()
        by_head = queries.view(requests, length, -1, dim).transpose(1, 2)
        return Case(
            f"decode {requests} x {context}" if length == 1 else f"prefill {context}",
            lambda: self.ops.attention(queries, cache, batch, AttentionSpec(dim**-0.5)),
            "SDPA, not paged",
            lambda: F.scaled_dot_product_attention(
                by_head, keys, values, is_causal=length > 1, enable_gqa=True
            ),
            2 * keys.nbytes if length == 1 else 0,
        )

    def linear(self, rows: int, outputs: int, inputs: int) -> Case:
        weight, x = self.random(outputs, inputs, scale=0.05), self.random(rows, inputs)
        prepared = self.ops.prepare_linear(weight)
        return Case(
            f"linear {rows} x {inputs} -> {outputs}",
            lambda: prepared(x),
            "F.linear",
            lambda: F.linear(x, weight),
            2 * weight.numel() if rows == 1 else 0,
        )

    def quantized(self, form: Form, outputs: int, inputs: int) -> Iterator[Case]:
        matrix, dtype = random_matrix(form, outputs, inputs, self.generator), self.sizes.dtype
        prepared = self.ops.prepare_quantized_linear([matrix], dtype, None, False)
        floats = self.ops.prepare_linear(matrix.dequantize().bfloat16().to(dtype))
        size = outputs * inputs * form.bits // 8 + matrix.scales.nbytes
        baselines = {"16 bits": floats}
        if form is INT4 and self.device.type == "cuda":
            baselines["PyTorch's int4"] = self.pytorchs_int4(outputs, inputs)
        for rows, (name, baseline) in product(self.sizes.quantized_rows, baselines.items()):
            x, title = self.random(rows, inputs), f"{form.element} {rows} x {inputs} -> {outputs}"
            yield Case(title, partial(prepared, x), name, partial(baseline, x), size * (rows <= 16))

    def pytorchs_int4(self, outputs: int, inputs: int) -> Linear:
        """On other weights of the same size."""
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=self.device)
        packed = torch._convert_weight_to_int4pack(codes, 8)
        scales = self.random(inputs // 128, outputs, 2)
        return lambda x: torch._weight_int4pack_mm(x, packed, 128, scales)

    def experts(self) -> Iterator[Case]:
        count, top_k, hidden, width = self.sizes.experts
        gate_up = self.random(count, 2 * width, hidden, scale=0.05)
        down = self.random(count, hidden, width, scale=0.05)
        prepared = self.ops.prepare_experts(gate_up, down)
        draw = partial(random_matrix, MXFP4, generator=self.generator)
        pairs = ((draw(2 * width, hidden), draw(hidden, width)) for _ in range(count))
        packed = self.ops.prepare_quantized_experts(pairs, count, self.sizes.dtype, 0, PLAIN)
        for tokens in self.sizes.expert_tokens:
            weights, ids = torch.rand(tokens, count, device=self.device).topk(top_k)
            given = self.random(tokens, hidden), ids, weights
            read = len(ids.unique()) * 3 * width * hidden  # weights
            floats = partial(prepared, *given)
            every = partial(reference.experts, *given, gate_up, down)
            yield Case(f"experts, {tokens} tokens", floats, "every expert", every, 2 * read)
            name = f"MXFP4 experts, {tokens} tokens"
            yield Case(name, partial(packed, *given), "16 bits", floats, read * 17 // 32)

    def sampling(self, rows: int, vocabulary: int) -> Iterator[Case]:
        logits = self.random(rows, vocabulary, scale=3).float()
        ones = torch.ones(rows, device=self.device)
        zeros = torch.zeros_like(ones, dtype=torch.int32)
        plain = SamplingMetadata(
            temperatures=ones,
            top_ks=zeros,
            top_ps=ones,
            min_ps=ones * 0,
            seeds=torch.arange(rows, device=self.device),
            choices=zeros,
            positions=zeros,
            any_truncated=False,
        )
        top_p = replace(plain, top_ps=ones * 0.9, any_truncated=True)

        def case(name: str, metadata: SamplingMetadata) -> Case:
            twin = reference.sample
            return Case(
                f"{name}, {rows} rows",
                lambda: self.ops.sample(logits, metadata),
                "sorting" if metadata.any_random else "argmax",
                lambda: twin(logits, metadata) if metadata.any_random else logits.argmax(-1),
            )

        yield case("greedy", replace(plain, temperatures=ones * 0, any_random=False))
        yield case("temperature", plain)
        yield case("top-p", top_p)
        yield case("top-k, top-p", replace(top_p, top_ks=zeros + 50))

    def cases(self) -> Iterator[Case]:
        sizes = self.sizes
        yield self.attention(1, sizes.prompt, sizes.prompt)
        yield from (self.attention(*shape, 1) for shape in sizes.decodes)
        yield from (self.linear(*shape) for shape in sizes.linears)
        for form, shape in product((FP8, INT4), sizes.quantized):
            yield from self.quantized(form, *shape)
        yield from self.experts()
        for shape in sizes.logits:
            yield from self.sampling(*shape)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=SIZES, default=None)
    name = parser.parse_args().device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    bench = Bench(torch.device(name))
    bandwidth = bench.ballast.nbytes / bench.seconds(bench.ballast.sum)
    print(bench.long_among_short(bandwidth), flush=True)
    hardware = (
        torch.cuda.get_device_name() if name == "cuda" else f"{torch.get_num_threads()} cores"
    )
    table = Table(
        *("Operation", "µs", "Baseline", "Baseline µs", "Times faster", "Share of bandwidth"),
        title=f"{hardware}; a plain sum reads {bandwidth / 1e9:.0f} GB/s",
    )
    for case in bench.cases():
        ours, theirs = bench.seconds(case.work), bench.seconds(case.baseline)
        share = f"{case.bytes_read / ours / bandwidth:.0%}" if case.bytes_read else ""
        times = (f"{ours * 1e6:.0f}", case.baseline_name, f"{theirs * 1e6:.0f}")
        table.add_row(case.name, *times, f"{theirs / ours:.2f}", share)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
