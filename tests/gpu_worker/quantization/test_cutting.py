"""A shard of a quantised matrix has exactly the weights of the same slice of the whole."""

import pytest
import torch

from gpu_worker.distributed.sharding import share
from gpu_worker.quantization.cutting import join, pad_rows, take_inputs, zero_rows
from tests.support.forms import FORMS, matrix_of


@pytest.mark.parametrize("form", FORMS)
def test_a_shard_may_cut_any_group(form):
    whole = matrix_of(form, 5, 768)
    for ranks in (2, 3, 7, 50):
        for inputs in (share(768, ranks, rank) for rank in range(ranks)):
            shard = take_inputs(whole, inputs)
            assert torch.equal(shard.dequantize(), whole.dequantize()[:, inputs])
            assert shard.order is None or ranks != 3  # no group is cut, so nothing is gathered


@pytest.mark.parametrize("form", ["W4A16", "AWQ", "GPTQ-8", "W4A16-channel"])
def test_a_shard_of_reordered_groups_stays_small(form):
    whole = matrix_of(form, 5, 4096, shuffled=True)
    for rank in range(2):
        inputs = share(4096, 2, rank)
        shard = take_inputs(whole, inputs)
        assert torch.equal(shard.dequantize(), whole.dequantize()[:, inputs])
        assert shard.columns < 1.5 * len(inputs)


def test_only_neighbours_of_one_form_and_order_are_joined():
    floats = torch.randn(3, 256)
    parts = [matrix_of("Q4_K", 2, 256, 0), matrix_of("Q4_K", 3, 256, 1), matrix_of("Q6_K", 4, 256)]
    parts += [floats, floats, matrix_of("AWQ", 1, 256)]
    parts += [matrix_of("AWQ", 2, 256, seed, shuffled=True) for seed in (1, 1, 2)]

    def widened(parts):
        return [part if torch.is_tensor(part) else part.dequantize() for part in parts]

    joined = widened(join(parts))
    assert [len(part) for part in joined] == [5, 4, 6, 1, 4, 2]
    assert torch.equal(torch.cat(joined), torch.cat(widened(parts)))


@pytest.mark.parametrize("form", FORMS)
def test_padded_and_silenced_rows_are_zero(form):
    matrix = matrix_of(form, 3, 256)
    changed = zero_rows(pad_rows(matrix, 2), slice(1)).dequantize()
    assert changed.any(1).tolist() == [False, True, True, False, False]
    assert torch.equal(changed[1:3], matrix.dequantize()[1:])
