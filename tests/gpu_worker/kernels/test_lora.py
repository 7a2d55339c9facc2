from dataclasses import replace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.lora import Pair
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.case import TOLERANCES
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from tests.support.lora_kernels import Slots, assert_adds_adapters
from tests.support.opening import opened
from tests.support.paged import make_batch

CPU = torch.device("cpu")


def test_each_token_gets_its_own_adapter_at_its_own_ranks(backend, dtype):
    slots = Slots(backend.ops, [(1, 0), (3, 3), (19, 4)], 41, (37, 16), dtype, backend.device)
    token_slots = torch.tensor([3, 0, 1, *[3] * 17, 0])
    out, x = torch.randn(21, 56).to(dtype), torch.randn(21, 50).to(dtype)[:, :41]
    added = assert_adds_adapters(slots, out, x, token_slots)
    assert torch.equal(added[2, 37:], out[2, 37:]), "a module that the adapter leaves alone"
    assert torch.equal(added[:, 53:], out[:, 53:]), "padding"


def test_a_wide_product_of_long_rows(backend):
    slots = Slots(backend.ops, [(5,)], 1100, (260,), torch.float16, backend.device)
    out, x = torch.randn(2, 260), torch.randn(2, 1100).half()
    assert_adds_adapters(slots, out, x, torch.tensor([0, 1]))


def test_an_id_stands_for_a_one_hot_row(backend):
    slots = Slots(backend.ops, [(6,), (17,)], 35, (20,), torch.float32, backend.device)
    ids, token_slots = torch.tensor([34, 0, 7, 16], dtype=torch.int32), torch.tensor([1, 2, 0, 2])
    out = torch.randn(4, 20)
    expected = slots.expected(out, torch.eye(35)[ids], token_slots)
    actual = assert_adds_adapters(slots, out, ids, token_slots)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "backend", ["native", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_tokens_bits_do_not_depend_on_its_batch(backend):
    slots = Slots(backend.ops, [(8,), (5,)], 70, (33,), torch.float32, backend.device)
    out, x, token_slots = torch.randn(40, 33), torch.randn(40, 70), torch.randint(1, 3, (40,))
    whole = slots.add(out, x, token_slots)
    # The interpreter's `dot` is NumPy's, whose sums depend on a row's place in its tile.
    first = 0 if backend.name == "interpreter" else 11
    for part in (slice(first, first + 1), slice(first, 18)):
        assert torch.equal(slots.add(out[part], x[part], token_slots[part]), whole[part])


def test_tokens_are_found_by_row_and_sorted_by_slot(backend):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    starts, rows = ints(0, 1, 3, 3, 4, 1104), ints(2, 0, 4, 1, 3)
    batch = replace(make_batch([(1, 1)] * 5), rows=rows, query_start_loc=starts)
    found = ints(*[9] * 1106)
    backend.ops.find_slots(ints(1, 0, 4, 1, 0), batch, found)
    assert found.tolist() == [4, 1, 1, 0, *[1] * 1100, 0, 0]

    order, starts = backend.ops.sort_by_slot(found, None, 4)
    assert starts.tolist() == [0, 1102, 1102, 1102, 1103]
    assert order[:1103].tolist() == [1, 2, *range(4, 1104), 0]
    order, starts = backend.ops.sort_by_slot(found, ints(0, 3, 1103), 4)
    assert (order[:2].tolist(), starts.tolist()) == ([2, 0], [0, 1, 1, 1, 2])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 77, 131), (64, 96, 32)])
def test_a_packed_pair_has_the_size_that_slots_are_made_for(backend, sizes):
    rank, inputs, outputs = sizes
    pair = Pair(torch.ones(rank, inputs), torch.zeros(outputs, rank))
    packed = backend.ops.pack_lora(pair, torch.float16)
    assert len(packed) == backend.ops.lora_bytes(*sizes, torch.float16)


@pytest.mark.parametrize("kind", TOLERANCES, ids=str)
@torch.inference_mode()
def test_the_start_up_check_passes_and_notices_a_wrong_slot(tiny_folder, kind, monkeypatch):
    config = opened(tiny_folder).config
    shapes = replace(shapes_of(config, Group.single(), kind, 16), lora_rank=16)
    for ops in find_backends(CPU).by_speed:
        assert max(each.error for each in check_kernel(Kernel.LORA, ops, shapes, CPU)) < (
            TOLERANCES[kind] / 2
        )
        monkeypatch.setattr(ops, "find_slots", lambda *_: None)
        assert all(each.problem for each in check_kernel(Kernel.LORA, ops, shapes, CPU))
