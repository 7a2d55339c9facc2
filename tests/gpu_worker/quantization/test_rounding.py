"""`--quantization` gives the model whose weights PyTorch's own quantisers would have rounded."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.quantization.rounding import FORMS, round_matrix
from octavo_core.errors import StartupError
from octavo_core.settings.worker import WorkerSettings
from tests.support import logits
from tests.support.checkpoints import edit_weights, reference_model, write_checkpoint
from tests.support.driving import load
from tests.support.logits import CPU, assert_matches, paged_logits, random_texts


def rounded(weight, element):
    largest = weight.abs().amax(1)
    if element == "fp8":
        scales = largest[:, None] / 448
        return (weight / scales).to(torch.float8_e4m3fn).float() * scales
    zeros = torch.zeros(len(weight), dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(weight, largest / 127, zeros, 0, -127, 127)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("floats"), "qwen3_moe")


@pytest.mark.parametrize("element", FORMS)
def test_every_projection_is_rounded_but_no_router_or_table(folder, tmp_path, element):
    stored = load_file(folder / "model.safetensors")
    changed = {name: rounded(t, element) for name, t in stored.items() if "_proj." in name}
    edit_weights(shutil.copytree(folder, tmp_path / "rounded"), add=changed)
    model = logits.load(folder, ops=TorchOps(), quantization=element)  # it rounds no activation
    assert_matches(reference_model(tmp_path / "rounded"), model)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "qwen3_vl_moe"])
def test_stacked_experts_are_rounded_too(tmp_path, family):
    folder, ops, packed = write_checkpoint(tmp_path, family, num_hidden_layers=1), TorchOps(), []
    right = ops.prepare_quantized_experts
    ops.prepare_quantized_experts = lambda *args: packed.append(1) or right(*args)
    models = (logits.load(folder, ops=ops, quantization=each) for each in (None, "int8"))
    exact, near = (paged_logits([model], random_texts()) for model in models)
    errors = (torch.cat(near) - torch.cat(exact)).norm(dim=1) / torch.cat(exact).norm(dim=1)
    assert packed == [1]
    assert 0 < errors.median() < 0.04


@pytest.mark.parametrize("element", FORMS)
def test_a_row_of_zeros_stays_zero_and_a_bad_number_stays_bad(element):
    weight = torch.tensor([[0, 0], [1, torch.nan], [1, -torch.inf], [3e38, -3e38]]).bfloat16()
    widened = round_matrix(weight, FORMS[element], CPU).dequantize()
    assert widened.isfinite().all(1).tolist() == [True, False, False, True]
    assert widened[0].tolist() == [0, 0]


def test_the_format_is_part_of_the_identity(tiny_folder, tiny_runner):
    others = [load(tiny_folder, quantization=element) for element in FORMS]
    assert len({runner.spec.model.identity for runner in (tiny_runner, *others)}) == 3
    assert [runner.spec.step_downs for runner in others] == [{}, {}]


def test_what_cannot_be_done_is_refused_by_name(tiny_folder, tmp_path):
    with pytest.raises(StartupError, match="--quantization bitsandbytes is not supported"):
        WorkerSettings(quantization="bitsandbytes")
    with pytest.raises(StartupError, match="--quantization awq is for a checkpoint that is stored"):
        load(tiny_folder, quantization="awq")
    with pytest.raises(StartupError, match=r"olmo2 has no native.*only float weights, not int8"):
        load(write_checkpoint(tmp_path, "olmo2"), quantization="int8")
