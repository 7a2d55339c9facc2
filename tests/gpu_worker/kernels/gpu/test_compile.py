"""Compile every kernel for real GPUs, from the very arguments that its launcher passes."""

import importlib
import pkgutil
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from gpu_worker.batch.layout import Layout
from gpu_worker.kernels import gpu
from gpu_worker.kernels.moe import Clamp, ExpertOptions, RoutingSpec
from gpu_worker.kernels.ops import AttentionSpec, HeadNorm
from tests.support.driving import request_table
from tests.support.paged import make_batch, make_cache, make_metadata
from tests.support.routers import ROUTERS, routing_inputs

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.decode import decode_choice
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.linear import BATCHES, Matrix, fused_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.prefill import prefill_choice
from tests.support.triton_compile import (
    LORA,
    QUANTIZED,
    SHARED_MEMORY,
    compile_all,
    misaligned,
    overlaps_loads,
)
from tests.support.triton_modes import recording

OPS = TritonOps(processors=108)


@dataclass(frozen=True)
class Model:
    """Runs each operation once on unwritten tensors. By default, Qwen3-30B-A3B's dimensions."""

    dtype: torch.dtype = torch.bfloat16
    heads: int = 32
    kv_heads: int = 4
    head_dim: int = 128
    block_size: int = 16
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    hidden: int = 2048
    width: int = 768
    vocabulary: int = 151_936

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def attend(self, batch, blocks=64, ops=OPS):
        cache = make_cache(OPS, blocks, self.block_size, self.kv_heads, self.head_dim, self.dtype)
        qkv = self.empty(len(batch.slot_mapping), (self.heads + 2 * self.kv_heads) * self.head_dim)
        norm = HeadNorm(self.empty(self.head_dim), self.empty(self.head_dim), 1e-6)
        queries = OPS.rope_and_store(qkv, torch.empty(9, self.head_dim), cache, batch, norm)
        OPS.store(queries[:, : self.kv_heads], queries[:, : self.kv_heads], cache, batch)
        sinks = torch.empty(self.heads) if self.sinks else None
        ops.attention(queries, cache, batch, AttentionSpec(0.1, self.window, self.softcap, sinks))

    def attend_with(self, batch, choice, tiling):
        ops = TritonOps(processors=108)
        ops.choices[choice] = tiling
        self.attend(batch, ops=ops)

    @property
    def attention_heads(self):
        group = self.heads // self.kv_heads
        return Heads(self.kv_heads, group, self.head_dim, self.block_size, self.dtype)

    def feed_forward(self, tokens):
        x, weight = self.empty(tokens, self.hidden), self.empty(self.hidden)
        OPS.rms_norm(x, weight, 1e-6)
        OPS.rms_norm(x, weight, 1e-6, x)
        OPS.act_and_mul(*self.empty(tokens, 2 * self.width).chunk(2, dim=1), "silu")
        OPS.sum_squares(x, (self.hidden // 2, self.hidden // 4), (0.5, 1))
        OPS.soft_cap(torch.empty(tokens, self.vocabulary), 30)
        product = OPS.prepare_linear(self.empty(self.hidden, self.hidden), weight)
        product(x[-1:])
        if product.fuses(tokens, gated=True):
            product.after_norm(x, weight, 1e-6, x if tokens % 3 else None, "silu")
        gate_up = self.empty(16, 2 * self.width, self.hidden)
        experts = OPS.prepare_experts(gate_up, self.empty(16, self.hidden, self.width))
        experts(x, *OPS.route(self.empty(tokens, 128), RoutingSpec(top_k=8)))

    def sample(self, metadata):
        OPS.sample(torch.empty(len(metadata.seeds) + 1, self.vocabulary)[1:], metadata)

    def begin_and_end_step(self):
        table, rows = request_table(4, 99, self.block_size, OPS), np.arange(3, dtype=np.int32)
        requests, samples = table.inputs.requests(3), table.inputs.samples(3)
        tensors = Layout.of(table, rows, 1 + rows, 1).empty_tensors(table)
        OPS.apply_writes(table.memory, table.inputs.writes)
        OPS.draft_ngrams(table.tensors, requests.rows, requests.drafts)
        OPS.build_batch(table.tensors, self.block_size, requests, tensors)
        logits = torch.empty(3, self.vocabulary)
        OPS.choose(logits, table.tensors, table.settings, samples, table.results)

    def warm_up(self):
        """What `Ops` says compiles everything."""
        for batch in (make_batch([(1, 1)]), *(make_batch([], [(n, n)]) for n in (2, 512))):
            self.attend(batch)
            self.feed_forward(len(batch.slot_mapping))
        self.sample(make_metadata(1))
        self.begin_and_end_step()


def launched_kernels():
    """The name of every function in the package that is launched with a grid."""
    names = set()
    for found in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}."):
        module = importlib.import_module(found.name)
        source = module.__loader__.get_source(found.name)
        names |= {name for name in vars(module) if re.search(rf" {name}\[(\(|grid)", source)}
    # See the test_*_compile.py of adapters, latents, delta nets and quantised weights.
    names -= QUANTIZED | LORA | {"_gemm"}  # which only a timing chooses
    return {name for name in names if "_latent_" not in name and "_delta_" not in name}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits(capability):
    def run():
        model = Model()
        model.warm_up()
        choice = decode_choice(model.attention_heads)
        apart = next(tiling for tiling in choice.candidates if tiling.merges_apart)
        model.attend_with(make_batch([(1, 1)]), choice, apart)

    compiled = compile_all(capability, run)
    assert {kernel.name for kernel in compiled} == launched_kernels()
    for kernel in compiled:
        if kernel.name in ("_paged_prefill", "_paged_decode", "_fused_moe", "_matmul"):
            assert "mma" in kernel.asm["ptx"], f"{kernel.name} uses no tensor cores"
            assert overlaps_loads(kernel), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_router_and_kind_of_expert_compiles_and_fits(capability):
    model = Model()

    def run():
        for router in ROUTERS:
            OPS.route(*routing_inputs(router, 3, model.dtype))
        gate_up, down = model.empty(4, 5760, 2880), model.empty(4, 2880, 2880)
        biases = {"gate_up_bias": model.empty(4, 5760), "down_bias": model.empty(4, 2880)}
        clamped = ExpertOptions(activation=Clamp(1.702, 7.0), **biases)
        for options in (clamped, ExpertOptions(activation="gelu_tanh")):
            experts = OPS.prepare_experts(gate_up, down, 0, options)
            for tokens in (1, 99):
                routes = OPS.route(model.empty(tokens, 4), RoutingSpec(top_k=4))
                experts(model.empty(tokens, 2880), *routes)

    for kernel in compile_all(capability, run):
        assert kernel.name != "_fused_moe" or overlaps_loads(kernel)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_loop_that_waits_for_each_load_is_noticed(stages):
    """At three stages the copies are asynchronous, but keys and values get one buffer each."""
    model = Model()
    choice = decode_choice(model.attention_heads)
    planted = choice.candidates[0]._replace(stages=stages)
    compiled = compile_all(90, lambda: model.attend_with(make_batch([(1, 1)]), choice, planted))
    [kernel] = (each for each in compiled if each.name == "_paged_decode")
    assert ("cp.async" in kernel.asm["ptx"]) == (stages == 3)
    assert not overlaps_loads(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("head_dim", [128, 256, 512])
def test_every_candidate_of_a_timing_compiles_and_fits(capability, head_dim):
    model, ops = Model(head_dim=head_dim), TritonOps(processors=108, capability=capability)
    product = ops.prepare_linear(model.empty(4096, 1024))

    def run():
        for choose, batch in [
            (decode_choice, make_batch([(1, 1)])),
            (prefill_choice, make_batch([], [(5, 5)])),
        ]:
            for tiling in (choice := choose(model.attention_heads)).candidates:
                model.attend_with(batch, choice, tiling)
        for most in BATCHES:
            choice = fused_choice(Matrix(4096, 1024, model.dtype, capability), most, True)
            for tiling in filter(None, choice.candidates):
                ops.choices[choice], x = tiling, model.empty(most or 300, 1024)
                product.after_norm(x, model.empty(1024), 1e-6, None, "silu")

    # An A100's limit. A smaller card leaves out what does not fit it.
    compile_all(capability, run, SHARED_MEMORY | {80: 163 * 1024})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_types_and_odd_sizes_compile_and_fit(capability, dtype):
    model = Model(dtype, heads=9, kv_heads=3, head_dim=64, hidden=576, vocabulary=49_155)
    compile_all(capability, model.warm_up)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 8, "block_size": 1},
        {"head_dim": 80, "heads": 15, "kv_heads": 5},
        {"head_dim": 96, "block_size": 256, "window": 4096},
        {"head_dim": 128, "heads": 1, "kv_heads": 1},
        {"head_dim": 256},
        {"head_dim": 256, "window": 512, "softcap": 50.0},
        {"head_dim": 64, "heads": 64, "kv_heads": 8, "window": 128, "sinks": True},
        {"head_dim": 512},
    ],
    ids=str,
)
def test_other_attention_shapes_compile_and_fit(capability, dtype, changes):
    batch = make_batch([(1, 1)], [(5, 5)])
    compile_all(capability, lambda: Model(dtype, **changes).attend(batch))


def test_the_options_of_rope_and_the_activations_compile():
    model, batch = Model(), make_batch([(1, 1)])

    def rope(dim, turned, parts, norm=None, *rest):
        cache = make_cache(OPS, 2, 16, 2, dim, model.dtype)
        qkv = model.empty(1, (6 + 2 * len(parts)) * dim)
        OPS.rope_and_store(qkv, torch.empty(9, turned), cache, batch, norm, parts, *rest)

    def run():
        weight, x = torch.empty(512), model.empty(2, 512)
        rope(512, 128, "qk", HeadNorm(weight, weight, 1e-6, values=True), None, True)
        rope(256, 64, "q", HeadNorm(weight, None, 1e-6), torch.empty(9))
        rope(128, 96, "qkv", HeadNorm(weight, weight, 1e-6, mean_squares=torch.empty(1, 2)))
        OPS.act_and_mul(x[:, :1], x, "sigmoid")
        OPS.prepare_linear(model.empty(64, 512)).after_norm(x, weight, 1e-6, x, "gelu_tanh")

    compile_all(80, run)


def test_no_size_compiles_anything_after_the_warm_up():
    model = Model(hidden=64, width=32, vocabulary=49_155, window=100)
    with recording() as variants:
        model.warm_up()
        warm = set(variants)
        for count in (1, 2, 3, 15, 16, 17, 32, 33, 256):
            decodes = [(1, 16 * count - 16 + count % 2)] * count
            for batch in (
                make_batch(decodes),
                make_batch([(min(count, 9), 40)] * count),
                make_batch(decodes, [(count, count)] * min(count, 16)),
            ):
                model.attend(batch, blocks=count)
                model.attend(misaligned(batch))
                model.feed_forward(len(batch.slot_mapping))
            for random, truncated in [(False, False), (True, False), (True, True)]:
                metadata = make_metadata(count, any_random=random, any_truncated=truncated)
                model.sample(metadata)
                model.sample(misaligned(metadata))
    assert set(variants) == warm
