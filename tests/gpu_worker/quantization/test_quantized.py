"""Every family loads quantised, on any ranks, and computes what transformers does."""

import zlib
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.kernels.quantized import Form, QuantizedMatrix
from gpu_worker.models import loader
from gpu_worker.quantization.rounding import read_floats
from octavo_core.errors import StartupError
from tests.support.checkpoints import FAMILIES, edit_weights, reference_model, write_checkpoint
from tests.support.logits import logits_on_ranks, random_texts
from tests.support.marks import slow_except
from tests.support.opening import opened

STEP = 2**-5
TEXTS = random_texts([12])
QUICK = ("qwen2", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5")


def write_on_a_grid(folder, family, **config):
    """Every matrix holds multiples of STEP, up to 15 of them."""
    write_checkpoint(folder, family, **config)
    tensors = load_file(folder / "model.safetensors")
    matrices = {name: t for name, t in tensors.items() if t.ndim > 1}
    edit_weights(
        folder, add={n: (t / STEP).round().clamp(-15, 15) * STEP for n, t in matrices.items()}
    )
    return folder


@dataclass
class FakeFormat:
    """Turns such a matrix into codes with no loss, by a scale and zero point drawn for each group.

    So transformers can run the same files, and any mix-up of rows, groups or columns shows.
    """

    reorders: bool = False
    leaves: tuple[str, ...] = ()
    name = "a fake"

    def read(self, matrix, weights):
        if matrix.name.endswith(self.leaves):
            return None
        weight = read_floats(matrix, weights)
        shape, order = (len(weight), -(-matrix.inputs // 32)), None
        drawn = torch.Generator().manual_seed(zlib.crc32(matrix.name.encode()))
        scales = STEP / torch.randint(1, 5, shape, generator=drawn)
        zeros = torch.randint(64, 192, shape, generator=drawn, dtype=torch.uint8)
        if self.reorders and matrix.expert is None and not matrix.exact:
            seed = matrix.inputs + matrix.name.count("v_proj")  # q and k share theirs, and v not
            order = torch.randperm(matrix.inputs, generator=drawn.manual_seed(seed)).int()
            weight = weight[:, order]
        groups = torch.arange(matrix.inputs) // 32
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().to(torch.uint8)
        form = Form(element="int8", group=32, zeros=True)
        return QuantizedMatrix(form=form, codes=codes, scales=scales, zeros=zeros, order=order)


@pytest.fixture
def logits_of(monkeypatch):
    def run(folder, format, ranks=1, expert_parallel=False):
        monkeypatch.setattr(loader, "choose_format", lambda *_: format)
        return logits_on_ranks(folder, *TEXTS, ranks, expert_parallel)

    return run


@pytest.mark.parametrize("family", slow_except(QUICK, FAMILIES))
def test_a_family_matches_transformers_however_it_is_cut(tmp_path, logits_of, family):
    folder = write_on_a_grid(tmp_path, family)
    with torch.inference_mode():
        expected = reference_model(folder)(torch.tensor(TEXTS), use_cache=False).logits[0]
    sparse = opened(folder).config.experts is not None
    for format, ranks, expert_parallel in (
        (FakeFormat(), 1, False),
        (FakeFormat(), 3, False),
        (FakeFormat(reorders=True), 2, False),
        (FakeFormat(leaves=("k_proj", "embed_tokens", "in_proj_a", "q_a_proj")), 2, sparse),
    ):
        found = logits_of(folder, format, ranks, expert_parallel)
        torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("left", ["experts.1.gate_proj", "experts.0.up_proj"])
def test_experts_that_are_only_partly_quantised_are_refused(tmp_path, logits_of, left):
    folder = write_on_a_grid(tmp_path, "qwen3_moe")
    with pytest.raises(StartupError, match=f"must all be quantised in one way.*{left} is not"):
        logits_of(folder, FakeFormat(leaves=(left,)))
