"""A weight that is no number is named, in whatever type it is stored."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

from gpu_worker.checkpoint.blame import blame_weights
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import convert


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_nan_in_safetensors_is_named(tmp_path, dtype):
    path = tmp_path / "model.safetensors"
    tensors = {"a.input_global_scale": torch.tensor(torch.inf), "a.weight": torch.ones(2).to(dtype)}
    save_file(tensors, path)
    assert blame_weights([path]) is None
    save_file(tensors | {"b.weight": torch.tensor([1, torch.nan]).to(dtype)}, path)
    assert "b.weight in" in blame_weights([path])


def test_a_nan_scale_in_a_gguf_file_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "floats", intermediate_size=64)
    path = convert(folder, tmp_path / "m.gguf", "Q8_0")
    assert blame_weights([path]) is None
    [stored] = [t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "blk.1.ffn_up.weight"]
    stored.data[-1, -34:-32] = 0xFF  # the scale of its last block
    stored.data.flush()
    assert "blk.1.ffn_up.weight in" in blame_weights([path])
