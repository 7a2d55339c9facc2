"""Which backend takes which prompt chunk. In the interpreter, PyTorch runs its CPU kernel."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import AttentionSpec
from tests.support.marks import triton_only
from tests.support.paged import make_batch, poisoned_cache

pytest.importorskip("triton")

from gpu_worker.kernels.gpu import attention
from gpu_worker.kernels.gpu.flash import Heads
from gpu_worker.kernels.gpu.prefill import prefill_choice
from gpu_worker.kernels.gpu.sdpa import TorchPrefill

pytestmark = triton_only

PADDED, ANY = TorchPrefill("FLASH_ATTENTION", 28, 32), TorchPrefill("FLASH_ATTENTION", 20)
CHUNKS = [(5, 5), (29, 29), (21, 21), (30, 41), (7, 7), (37, 37)]  # the fourth has a prefix


def check(backend, batch, spec, choose):
    cache = poisoned_cache(backend.ops, batch, 1, 24, torch.float16)
    queries = backend.random(len(batch.positions), 3, 24, dtype=torch.float16)
    choose(backend.ops.choices, Heads.of(cache, queries))
    expected = reference.attention(queries, cache, batch, spec)
    backend.assert_close(backend.ops.attention(queries, cache, batch, spec), expected)


@pytest.mark.parametrize(
    ("faster", "options", "changes", "expected"),
    [
        ([PADDED, ANY], {}, {}, [(PADDED, 29), (ANY, 21), (ANY, 37)]),
        ([ANY], {"window": 29}, {}, [(ANY, 29), (ANY, 21)]),
        ([PADDED], {}, {}, [(PADDED, 29)]),
        ([ANY], {"softcap": 2.0}, {}, []),
        ([ANY], {"sinks": torch.ones(3)}, {}, []),
        ([ANY], {}, {"bounds_only": True}, []),
        ([ANY], {}, {"prefill_contexts": ()}, []),
    ],
)
def test_a_faster_backend_takes_only_the_chunks_that_it_can(
    backend, monkeypatch, faster, options, changes, expected
):
    taken, attend = [], TorchPrefill.__call__

    def noting(self, call, tokens):
        taken.append((self, tokens.stop - tokens.start))
        attend(self, call, tokens)

    def choose(choices, heads):
        for each in faster:
            choices[attention.backend_choice(each, heads)] = each

    monkeypatch.setattr(attention, "PREFILL_BACKENDS", (PADDED, ANY))
    monkeypatch.setattr(TorchPrefill, "__call__", noting)
    batch = replace(make_batch([(2, 9)], CHUNKS, device=backend.device), **changes)
    moved = {k: v.to(backend.device) if torch.is_tensor(v) else v for k, v in options.items()}
    check(backend, batch, AttentionSpec(0.3, **moved), choose)
    assert taken == expected


@pytest.mark.parametrize("index", range(1, 4))
def test_the_other_tilings_of_our_own_kernel(backend, index):
    def choose(choices, heads):
        choices[prefill_choice(heads)] = prefill_choice(heads).candidates[index]

    batch = make_batch([], [(45, 190), (3, 3)], device=backend.device)
    check(backend, batch, AttentionSpec(0.3), choose)
