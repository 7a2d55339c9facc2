import torch

from gpu_worker.platform.openmp import serial_pytorch


def test_pytorch_has_one_thread_inside_and_its_own_number_again_after():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with serial_pytorch():
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
