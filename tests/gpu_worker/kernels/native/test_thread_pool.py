import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.platform.device import is_out_of_memory


def product(threads):
    torch.manual_seed(0)
    weight, x = torch.randn(700, 64), torch.randn(30, 64)
    linear = NativeOps.build(threads).prepare_linear(weight)
    return lambda: linear(x).numpy()


def test_callers_with_different_thread_counts_share_the_pool():
    expected = product(1)()

    def always_right(run):
        return all(np.array_equal(run(), expected) for _ in range(300))

    with ThreadPoolExecutor() as callers:
        assert all(callers.map(always_right, [product(threads) for threads in (1, 2, 5, 9)]))


def fork_and_count_threads():
    run = product(3)
    expected = run()
    if not (child := os.fork()):
        right = np.array_equal(run(), expected) and psutil.Process().num_threads() == 3
        os._exit(0 if right else 1)
    return os.waitpid(child, 0)[1]


def fork_and_idle():
    run = product(3)
    if not (child := os.fork()):
        run()
        before = time.process_time()
        time.sleep(0.3)
        os._exit(0 if time.process_time() - before < 0.03 else 1)
    return os.waitpid(child, 0)[1]


@pytest.fixture(scope="module")
def new_process():
    """Once another test has used gRPC, a fork of this process starts gRPC's threads too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_a_forked_child_starts_threads_of_its_own(new_process):
    assert new_process.submit(fork_and_count_threads).result() == 0


def test_idle_threads_use_no_processor(new_process):
    assert new_process.submit(fork_and_idle).result() == 0


@pytest.mark.parametrize(("threads", "rows"), [(1, 1), (3, 1), (3, 5000)])
def test_scratch_memory_that_is_refused_is_an_error_and_the_next_call_is_right(threads, rows):
    """Each row's task first asks for room for its columns, which no address space has."""
    ops, x = NativeOps.build(threads), torch.randn(900, 64)
    vast = {"data": x.data_ptr(), "dtype": 0, "columns": 2**55, "stride": 0}
    matrices = dict.fromkeys(("x", "residual", "weight", "bias"), vast)
    for _ in range(2):
        with pytest.raises(MemoryError, match=f"could not get {2**57:,} bytes") as caught:
            ops.launcher.launch("layer_norm", rows, eps=1.0, **matrices)
        assert is_out_of_memory(caught.value)
        normed = ops.layer_norm(x.clone(), x * 0, torch.ones(64), torch.zeros(64), 1e-5)
        torch.testing.assert_close(normed, torch.layer_norm(x, [64]))
