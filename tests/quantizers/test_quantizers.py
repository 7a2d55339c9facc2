"""A real tool's checkpoint gives the logits of the weights that the tool reads back from it."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationScheme

from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.programs import ROOT
from tests.support.quantizers import (
    Pair,
    assert_loads_exactly,
    decompress,
    quantization_of,
    save_pair,
    stored_tensors,
)

pytestmark = pytest.mark.slow

PYTHON = ROOT / ".venv-quantizers" / "bin" / "python"
OFFLINE = dict.fromkeys(
    ["DO_NOT_TRACK", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"], "1"
)
# Two ranks cut a group of 64 in attention's output, in the MLP and in each expert.
SIZES = {"vocab_size": 160, "hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
EXPERTS = {"moe_intermediate_size": 192, "mlp_only_layers": [], "num_experts": 4}
RECIPES = {
    "llmcompressor": "gptq smoothquant static-fp8 rotated "
    "asymmetric-moe nvfp4-moe mxfp4-moe blocks-moe",
    "gptqmodel": "act-order v2 8-bit-by-output dynamic act-order-moe",
    "autoawq": "gemm",
    "auto_round": "mixed asymmetric as-gptq as-awq packed-as-awq moe",
    "modelopt": "fp8 fp8-by-output fp8-blocks int8 mxfp8 mxfp4 nvfp4-moe mixed-moe",
}


@pytest.fixture(scope="module")
def written_by(tmp_path_factory):
    if not PYTHON.is_file():
        pytest.fail("The quantisation tools are not installed; run `make test-quantizers`.")
    folder = tmp_path_factory.mktemp("quantizers")
    write_checkpoint(folder / "dense", "llama", **SIZES)
    write_checkpoint(folder / "moe", "qwen3_moe", **SIZES, **EXPERTS)

    @cache
    def run(tool):
        command = [PYTHON, Path(__file__).with_name("recipes.py"), tool, folder]
        own = {"TORCHDYNAMO_DISABLE": "1", "XDG_CACHE_HOME": str(folder / "cache")}
        environment = os.environ | OFFLINE | own
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return folder / tool

    return run


def read_back(folder):
    if (folder / "read_back.pt").is_file():
        return torch.load(folder / "read_back.pt")
    stored = stored_tensors(folder)
    [group] = quantization_of(folder)["config_groups"].values()
    modules = [
        name.removesuffix("weight_scale") for name in stored if name.endswith("weight_scale")
    ]
    return {
        f"{module}weight": decompress(
            {name.removeprefix(module): each for name, each in stored.items() if module in name},
            QuantizationScheme(**group),
        )
        for module in modules
    }


def paired(written, scratch):
    """A tool may have changed what it leaves as floats too, as when it smooths the norms."""
    source = written.parents[1] / ("moe" if written.name.endswith("moe") else "dense")
    weights = stored_tensors(written) | read_back(written)
    floats = {name: weights[name].float() for name in stored_tensors(source)}
    return Pair(written, save_pair(source, scratch, {}, floats).dequantised)


@pytest.mark.parametrize(
    ("tool", "recipe"), [(tool, name) for tool, names in RECIPES.items() for name in names.split()]
)
def test_logits_are_those_of_the_dequantised_model(written_by, tmp_path, tool, recipe):
    pair = paired(written_by(tool) / recipe, tmp_path)
    assert_loads_exactly(pair)
    assert_loads_exactly(pair, ranks=2)
    if tool in ("modelopt", "gptqmodel"):  # whose older releases wrote only their own file
        edit_config(pair.quantised, drop=["quantization_config"])
        assert_loads_exactly(pair)
