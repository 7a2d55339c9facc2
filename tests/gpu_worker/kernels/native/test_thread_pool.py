import os
import time
from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own():
    run = product(3)
    expected = run()
    if not (child := os.fork()):
        right = np.array_equal(run(), expected) and psutil.Process().num_threads() == 3
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_idle_threads_use_no_processor():
    run = product(3)
    if not (child := os.fork()):  # where no other test's threads are counted
        run()
        before = time.process_time()
        time.sleep(0.3)
        os._exit(0 if time.process_time() - before < 0.03 else 1)
    assert os.waitpid(child, 0)[1] == 0
