import os
import subprocess
import sys

PROGRAM = """
import psutil, torch
from gpu_worker.kernels.pytorch.linear import prepare_linear

linears = [prepare_linear(torch.randn(width, 64)) for width in (64, 256)]
before = psutil.Process().memory_info().rss
for rows in range(1, 513):
    for linear in linears:
        linear(torch.randn(rows, 64))
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def test_steps_of_every_size_leave_little_memory_behind():
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=env)) < 200
