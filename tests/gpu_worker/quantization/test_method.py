"""A weight format plugs in by layer name, and no layer or family knows of it."""

import shutil
from collections import Counter

import torch
from safetensors.torch import load_file

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.models.loader import load_model
from gpu_worker.quantization.unquantized import unquantized
from octavo_core.settings.worker import WorkerSettings
from tests.support.backends import fastest_ops
from tests.support.checkpoints import edit_weights, reference_model
from tests.support.logits import CPU, assert_matches


class FakeInt8Method:
    """A made-up format: int8 weights, with a scale for each output in a tensor beside them."""

    def load_linear(self, spec, weights, ops):
        packed, scales = [], []
        for name, outputs, rows in spec.parts:
            packed.append(
                weights.read_raw(f"{name}.weight", (outputs, spec.inputs), rows, spec.columns)
            )
            scales.append(weights.read(f"{name}.scale", (outputs,), rows))
        packed, scales = torch.cat(packed), torch.cat(scales)
        assert packed.dtype == torch.int8
        return lambda x: x @ packed.float().T * scales


def test_quantised_and_float_layers_mix_in_one_model(tiny_folder, tmp_path):
    quantised, rounded = {}, {}
    for name, weight in load_file(tiny_folder / "model.safetensors").items():
        if ".mlp." in name or name.startswith("lm_head"):
            scale = weight.abs().amax(1) / 127
            packed = (weight / scale[:, None]).round().to(torch.int8)
            quantised |= {name: packed, name.removesuffix("weight") + "scale": scale}
            rounded[name] = packed * scale[:, None]
    for name, tensors in (("quantised", quantised), ("rounded", rounded)):
        edit_weights(shutil.copytree(tiny_folder, tmp_path / name), add=tensors)
    asked = Counter()

    def method_for(layer):
        asked[layer.rpartition(".")[2]] += 1
        return unquantized(layer) if ".self_attn." in layer else FakeInt8Method()

    checkpoint = open_checkpoint(str(tmp_path / "quantised"), WorkerSettings())
    model = load_model(
        checkpoint, fastest_ops(CPU), CPU, torch.float32, Group.single(), method_for=method_for
    )
    assert asked == {"qkv_proj": 3, "o_proj": 3, "gate_up_proj": 3, "down_proj": 3, "lm_head": 1}
    assert_matches(reference_model(tmp_path / "rounded"), model)
