"""Attention within the pieces of images, over each backend's layout of the cache."""

import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_worker.kernels import reference
from gpu_worker.kernels.forward_batch import ImageTokens, Piece
from gpu_worker.kernels.ops import AttentionSpec, KVCache
from gpu_worker.kernels.pytorch import two_way
from gpu_worker.kernels.pytorch.ops import TorchOps
from tests.support.kv_float8 import FLOAT8, attention_and_expected
from tests.support.paged import make_batch, poisoned_cache

# One opens a prompt, one ends it, and one lies amid a later chunk.
PIECES = Piece(1, 1, 0, 9), Piece(1, 12, 11, 9), Piece(2, 24, 63, 21)


def image_batch(device):
    batch, none = make_batch([(1, 40)], [(20, 20), (30, 90)], device=device), torch.empty(0)
    return replace(batch, images=ImageTokens(none, none, PIECES))


def attended(ops, queries, cache, batch, spec):
    out = reference.attention(queries, cache, batch, spec)
    ops.attend_two_way(queries, cache, batch, spec, out)
    return out


@pytest.mark.parametrize("window", [None, 1, 5, 20, 70])
def test_the_reference_is_attention_under_transformers_mask(window):
    batch, spec = image_batch("cpu"), AttentionSpec(0.3, window)
    cache = poisoned_cache(TorchOps(), batch, 2, 16, torch.float32)
    queries, seen = torch.randn(51, 2, 16), torch.arange(90)
    keys, values = reference.read(cache, batch.block_tables[2, seen // 16], seen % 16)
    inside = (seen >= 63) & (seen < 84)
    age = seen[:, None] - seen
    mask = ((age >= 0) | inside[:, None] & inside) & (age < (window or 90))
    by_head = (each.transpose(0, 1) for each in (queries[21:], keys, values))
    expected = F.scaled_dot_product_attention(*by_head, mask[60:], scale=0.3).transpose(0, 1)
    torch.testing.assert_close(attended(reference, queries, cache, batch, spec)[21:], expected)


@pytest.mark.parametrize("window", [None, 5, 70])
def test_matches_the_reference_over_shuffled_blocks_in_a_pool_of_nan(backend, dtype, window):
    batch, spec = image_batch(backend.device), AttentionSpec(0.3, window)
    cache = poisoned_cache(backend.ops, batch, 2, 16, dtype)
    inputs = backend.random(51, 8, 16, dtype=dtype)[:, :6], cache, batch, spec
    backend.assert_close(attended(backend.ops, *inputs), attended(reference, *inputs))


@pytest.mark.parametrize("kv_dtype", FLOAT8)
def test_a_long_float8_context_is_read_a_head_at_a_time(backend, monkeypatch, kv_dtype):
    monkeypatch.setattr(two_way, "MAX_GATHERED", 1)
    batch, spec = image_batch(backend.device), AttentionSpec(0.3, 30)
    sizes = (6, 2), 24, torch.float32, FLOAT8[kv_dtype]
    inputs, causal = attention_and_expected(backend.ops, batch, *sizes, spec)
    out = attended(backend.ops, *inputs)
    backend.assert_close(out, attended(reference, *inputs))
    assert not torch.allclose(out, causal, atol=0.01)


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that operations make, for as long as they live."""

    held = peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and not operation._schema.returns[0].alias_info:
            size = out.untyped_storage().nbytes()
            self._add(size)
            weakref.finalize(out.untyped_storage(), self._add, -size)
        return out

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("window", "most"), [(None, 256 * 2**20), (1024, 64 * 2**20)])
def test_a_long_context_takes_less_memory_than_a_steps_mlp(monkeypatch, kv_dtype, window, most):
    """The step that sizes a GPU's pool has no image. Its attention keeps no scores."""
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, **__: q.clone())
    context, length = 131_072, 1120
    pieces = tuple(Piece(0, i * length, context - (7 - i) * length, length) for i in range(7))
    with torch.device("meta"):
        stored = torch.empty(context // 16, 4, 16, 256, dtype=kv_dtype)
        cache = KVCache(stored, stored, scales=torch.ones(2, 4) if stored.itemsize == 1 else None)
        queries = torch.empty(7 * length, 8, 256, dtype=torch.bfloat16)
        tables = torch.empty(1, context // 16, dtype=torch.int32)
    batch = replace(image_batch("cpu"), block_tables=tables, images=ImageTokens(None, None, pieces))
    with Memory() as memory:
        two_way.attend_two_way(queries, cache, batch, AttentionSpec(0.3, window), queries)
    assert memory.held < 2**24  # for each cache group, until the step ends
    assert 2**20 < memory.peak < most
