"""Parameters that need a GPU, or that only `make test-slow` runs."""

import pytest

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
# For the `backend` fixture of the kernels' tests.
triton_only = pytest.mark.parametrize("backend", ["interpreter", CUDA], indirect=True)


def slow_except(quick, names):
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
