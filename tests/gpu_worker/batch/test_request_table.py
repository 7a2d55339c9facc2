import numpy as np
import pytest

from gpu_worker.batch.input_buffer import MAX_WRITES
from gpu_worker.kernels.pytorch.ops import TorchOps
from tests.support.driving import request_table


@pytest.mark.parametrize("length", [MAX_WRITES // 2, MAX_WRITES, 2 * MAX_WRITES + 1])
def test_prompts_that_one_upload_cannot_hold_arrive_whole(length):
    table = request_table(3, length + 1, 16, TorchOps())
    prompts = np.arange(1, 1 + 3 * length, dtype=np.int32).reshape(3, length)
    for row, prompt in enumerate(prompts):
        table.put_row(table.tokens, row, prompt)
    table.flush()
    np.testing.assert_array_equal(table.tokens, np.pad(prompts, ((0, 1), (0, 1))))
    assert int(table.memory.count_nonzero()) == prompts.size


def test_values_that_would_run_into_the_next_row_are_refused():
    table = request_table(2, 8, 4, TorchOps())
    with pytest.raises(ValueError, match="holds 8 values, not 9"):
        table.put_row(table.tokens, 0, np.ones(9, np.int32))
