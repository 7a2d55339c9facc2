import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from gpu_worker.kernels.native.ops import NativeOps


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
