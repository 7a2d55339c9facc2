import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.checkpoint.weights import StoredWeights
from octavo_core.errors import StartupError
from tests.support.checkpoints import edit_weights


@pytest.fixture
def file(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"


def open_weights(file):
    return StoredWeights([file], torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("first", "last"), [(0, 1), (0.5, 1), (0.9, 1), (0.3, 0.7)])
def test_a_gap_of_zeros_is_refused_by_the_files_name(file, first, last):
    content = bytearray(file.read_bytes())
    data = 8 + int.from_bytes(content[:8], "little")
    start, end = (data + int(share * (len(content) - data)) for share in (first, last))
    content[start:end] = bytes(end - start)
    file.write_bytes(content)
    with pytest.raises(StartupError, match=r"model\.safetensors has a run of zeros"):
        open_weights(file)


def test_padding_and_matrices_that_are_switched_off_are_no_gap(file):
    tensors = load_file(file)
    changed = {
        name: torch.zeros_like(tensor)
        for name, tensor in tensors.items()
        if "layers.1." in name and ("down_proj" in name or "o_proj" in name or "v_proj" in name)
    }
    changed["model.embed_tokens.weight"] = padded = tensors["model.embed_tokens.weight"].clone()
    padded[-8:] = 0
    edit_weights(file.parent, add=changed)
    assert set(open_weights(file).names) == set(tensors)


@pytest.mark.parametrize("ends", [{}, {"c.weight": torch.zeros(64, 64)}], ids=["alone", "zeros"])
def test_zeros_on_either_side_of_a_written_vector_are_no_gap(tmp_path, ends):
    padded = torch.cat([torch.rand(32, 64), torch.zeros(32, 64)])
    tensors = {"a.weight": padded, "b.weight": torch.ones(64), **ends}
    save_file(tensors, file := tmp_path / "model.safetensors")
    assert set(open_weights(file).names) == set(tensors)


@pytest.mark.parametrize("leaf", ["up_proj.weight_packed", "up_proj.qweight", "down_proj_blocks"])
def test_a_gap_in_packed_weights_is_refused_too(tmp_path, leaf):
    file = tmp_path / "model.safetensors"
    save_file({f"{i}.{leaf}": torch.ones(8, 64, dtype=torch.int32) for i in range(4)}, file)
    file.write_bytes(file.read_bytes()[:-5000] + bytes(5000))
    with pytest.raises(StartupError, match="has a run of zeros"):
        open_weights(file)
