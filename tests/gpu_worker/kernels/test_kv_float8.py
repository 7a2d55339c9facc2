"""Each backend over a float8 cache. The start-up check's tests cover rope and the latent write."""

import pytest
import torch

from gpu_worker.kernels.ops import AttentionSpec
from gpu_worker.kernels.pytorch.portable import PortableOps
from tests.support import kv_float8
from tests.support.kv_float8 import FLOAT8, attention_and_expected, latent_and_expected
from tests.support.marks import triton_only
from tests.support.paged import make_batch

E4M3 = FLOAT8["e4m3"]
MIXED = {"decodes": [(1, 140), (3, 33), (1, 0)], "prefills": [(20, 90), (7, 7)]}


@pytest.fixture(params=FLOAT8)
def kv_dtype(request):
    return FLOAT8[request.param]


def test_the_write_rounds_and_saturates_as_pytorch_does(backend, kv_dtype):
    kv_float8.assert_rounds_as_pytorch(backend.ops, kv_dtype, backend.device)


def test_every_byte_is_read_as_its_value(backend, dtype, kv_dtype):
    for ops in backend.attention_variants():  # on a new card, also as an older one reads them
        kv_float8.assert_reads_every_byte(ops, kv_dtype, dtype, backend.device)


def check(backend, layout, dtype, kv_dtype=E4M3, **options):
    batch, spec = make_batch(**layout, device=backend.device), AttentionSpec(0.3, **options)
    inputs, expected = attention_and_expected(backend.ops, batch, (6, 2), 24, dtype, kv_dtype, spec)
    for ops in backend.attention_variants():
        backend.assert_close(ops.attention(*inputs), expected)


def test_attention_is_that_over_the_widened_cache(backend, dtype):
    check(backend, MIXED, dtype)


def test_with_a_window_a_cap_and_sinks(backend, kv_dtype):
    check(backend, MIXED, torch.float32, kv_dtype, window=40, softcap=2.0, sinks=backend.random(6))


def test_one_token_alone(backend):
    check(backend, {"decodes": [(1, 200)]}, torch.float16)


def test_latent_attention_is_that_over_the_widened_cache(backend, dtype, kv_dtype):
    batch = make_batch([(2, 70)], [(5, 20)], device=backend.device)
    inputs, expected = latent_and_expected(backend.ops, batch, 6, (24, 6), dtype, kv_dtype)
    for ops in backend.attention_variants():
        backend.assert_close(ops.latent_attention(*inputs), expected)


def test_portable_ops_write_and_read_as_pytorch_does(kv_dtype):
    kv_float8.assert_rounds_as_pytorch(PortableOps(), kv_dtype)
    kv_float8.assert_reads_every_byte(PortableOps(), kv_dtype, torch.bfloat16)


@triton_only
def test_pytorchs_flash_attention_reads_a_fresh_chunk_rounded(backend, monkeypatch):
    from gpu_worker.kernels.gpu import attention
    from gpu_worker.kernels.gpu.flash import Heads
    from gpu_worker.kernels.gpu.sdpa import TorchPrefill

    flash = TorchPrefill("FLASH_ATTENTION", 20)
    monkeypatch.setattr(attention, "PREFILL_BACKENDS", (flash,))
    monkeypatch.setattr(attention, "prefill", None)  # our own kernel
    heads = Heads(2, 3, 24, 16, torch.float16, E4M3)
    backend.ops.choices[attention.backend_choice(flash, heads)] = flash
    batch = make_batch([], [(29, 29)], device=backend.device)
    sizes = (6, 2), 24, torch.float16, E4M3
    inputs, expected = attention_and_expected(backend.ops, batch, *sizes, AttentionSpec(0.3))
    backend.assert_close(backend.ops.attention(*inputs), expected)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_the_conversion_of_newer_cards_gives_the_same_attention(backend):
    """The interpreter's own reads NaN as 480, so this shows only that numbers are right."""
    backend.ops = type(backend.ops)(processors=3, capability=90)
    check(backend, MIXED, torch.float16)
