"""Quantisers split stacks of experts, and round matrices that no layer reads."""

import re
from functools import partial

import pytest
import torch

from gpu_worker.quantization.formats import format_of
from octavo_core.errors import StartupError
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.fake_groups import fake_groups
from tests.support.logits import load
from tests.support.opening import opened
from tests.support.quantizers import (
    SIZES,
    assert_loads_exactly,
    compressed_tensors,
    scheme,
    stored_tensors,
)

EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(\w+)")


def split_experts(folder):
    """As llmcompressor and ModelOpt do before they round."""
    stacks = {name: t for name, t in stored_tensors(folder).items() if ".experts." in name}
    matrices = {}
    for name, stack in stacks.items():
        module, _, leaf = name.rpartition(".")
        kinds = ("gate", "up") if leaf == "gate_up_proj" else ("down",)
        for index, expert in enumerate(stack):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                matrices[f"{module}.{index}.{kind}_proj.weight"] = matrix.clone()
    edit_weights(folder, drop=stacks, add=matrices)


def stack_experts(folder, suffixes):
    """Each kind of tensor in `suffixes` becomes a stack with that suffix, and the others go."""
    stored, stacks = stored_tensors(folder), {}
    separate = {name: match for name in stored if (match := EXPERT.fullmatch(name))}
    for module, _, part in {match.groups() for match in separate.values()}:
        if part in suffixes:
            gate, up, down = (
                torch.stack([stored[f"{module}.{index}.{kind}_proj.{part}"] for index in range(5)])
                for kind in ("gate", "up", "down")
            )
            stacks[f"{module}.gate_up_proj{suffixes[part]}"] = torch.cat([gate, up], dim=1)
            stacks[f"{module}.down_proj{suffixes[part]}"] = down
    edit_weights(folder, drop=separate, add=stacks)


@pytest.fixture
def gemma_4(tmp_path):
    """Its hidden size is four times an expert's width, as in Gemma 4 26B-A4B."""
    sizes = {"hidden_size": 128, "intermediate_size": 160, "moe_intermediate_size": 32}
    split_experts(source := write_checkpoint(tmp_path / "floats", "gemma4", **sizes))

    def quantise(group):
        pair = compressed_tensors(source, tmp_path, group | {"targets": [r"re:.*\.experts\."]})
        stack_experts(pair.dequantised, {"weight": ""})
        return pair

    return quantise


def test_gemma_4_takes_experts_one_by_one(gemma_4):
    assert_loads_exactly(gemma_4(scheme("NVFP4")), ranks=2)


def test_a_stack_may_be_packed_in_words(gemma_4):
    pair = gemma_4(scheme("W4A16", group_size=32))
    stack_experts(pair.quantised, {"weight_packed": "_packed", "weight_scale": "_scale"})
    assert_loads_exactly(pair)


def test_a_stack_that_packing_makes_square_is_not_taken_as_transposed(gemma_4):
    pair = gemma_4(scheme("MXFP4A16"))
    stack_experts(pair.quantised, {"weight_packed": "", "weight_scale": "_weight_scale"})
    assert_loads_exactly(pair)


def test_layers_that_share_kv_may_hold_quantised_projections_for_it(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 160}
    source = write_checkpoint(tmp_path / "floats", "gemma4_text", **sizes)
    spare = {f"model.layers.4.self_attn.{kind}_proj.weight": torch.ones(8, 96) for kind in "kv"}
    edit_weights(source, add=spare)
    pair = compressed_tensors(source, tmp_path, scheme("FP8_DYNAMIC"))
    edit_weights(pair.dequantised, drop=spare)
    assert_loads_exactly(pair)


def test_a_stray_tensor_is_refused_by_the_rank_that_holds_its_expert(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, mlp_only_layers=[])
    stray = "model.layers.0.mlp.experts.0.down_proj.bias"
    edit_weights(folder, add={stray: torch.ones(1)})
    holder, other = (partial(load, folder, group) for group in fake_groups(2, expert_parallel=True))
    other()
    with pytest.raises(StartupError, match=f"{stray}, which has no place"):
        holder()


def test_the_start_up_check_covers_the_groups_of_a_shard_in_activation_order(tmp_path):
    said = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    edit_config(write_checkpoint(tmp_path, **SIZES), quantization_config=said)
    forms = format_of(opened(tmp_path)).forms
    assert {form.group for form in forms} == {128, 32}
