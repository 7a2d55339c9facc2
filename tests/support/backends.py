"""The kernels that a test runs on when it does not care which."""

from gpu_worker.kernels.select import find_backends


def fastest_ops(device):
    """Unchecked, and on a GPU with every choice at its default."""
    return find_backends(device).by_speed[0]
