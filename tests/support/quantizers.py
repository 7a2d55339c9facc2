"""Quantises small checkpoints with the formats' own libraries, which also say what they stand for.

Each function takes a checkpoint of floats and returns two folders: the quantised checkpoint, and
one of floats with the weights that the library reads back from it.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gpu_worker.checkpoint.checkpoint import open_checkpoint
from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel, mix_ops
from gpu_worker.kernels.torch_quantized import TorchQuantizedOps
from gpu_worker.models.loader import load_model
from gpu_worker.quantization.formats import format_of
from octavo_core.settings.worker import WorkerSettings
from tests.support.backends import fastest_ops
from tests.support.checkpoints import edit_config, edit_weights, reference_model
from tests.support.logits import CPU, assert_matches

# Widths that groups of 32 divide, though two or three ranks cut such a group.
SIZES = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160}
_FLOATS = re.compile(
    r".*(embed_tokens|lm_head|\.gate\.|router|shared_expert_gate|vision|projector)"
)


class Pair(NamedTuple):
    quantised: Path
    dequantised: Path


def stored_tensors(folder):
    return load_file(Path(folder) / "model.safetensors")


def save_pair(source, folder, quantised, dequantised, config=None):
    """`quantised` holds the tensors that take the place of those that `dequantised` names."""
    pair = Pair(*(shutil.copytree(source, Path(folder) / name) for name in Pair._fields))
    for each, tensors in zip(pair, (quantised, dequantised), strict=True):
        edit_weights(each, drop=dequantised, add={k: v.contiguous() for k, v in tensors.items()})
    if config:
        edit_config(pair.quantised, quantization_config=config)
    return pair


def projections(source):
    """The matrices that tools quantise unless they are told otherwise."""
    return {
        name: tensor
        for name, tensor in stored_tensors(source).items()
        if tensor.ndim > 1 and name.endswith(("weight", "proj")) and "conv1d" not in name
        if not _FLOATS.match(name)
    }


def scheme(preset, targets=("Linear",), **weights):
    """One of compressed-tensors' presets, with changes to its `weights`."""
    found = preset_name_to_scheme(preset, list(targets)).model_dump()
    return found | {"weights": found["weights"] | weights}


@torch.no_grad()
def compressed_tensors(source, folder, *groups, ignore=("lm_head",), dtype=torch.bfloat16):
    """The library chooses the modules, rounds, packs, writes the config, and unpacks."""
    model = _as_modules(stored_tensors(source), dtype)
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantised, dequantised = {}, {}
    for name, module in modules.items():
        tensors = {key: value for key, value in module.state_dict().items() if key != "bias"}
        quantised |= {f"{name}.{key}": value for key, value in tensors.items()}
        dequantised[f"{name}.weight"] = decompress(tensors, module.quantization_scheme)
    pair = save_pair(source, folder, quantised, dequantised)
    compressor.update_config(pair.quantised)
    return pair


def decompress(tensors, scheme):
    """In float32. Left to itself, the library rounds each weight to 16 bits."""
    if (scheme.weights.type, scheme.weights.num_bits) == ("float", 4):
        packed, scale = tensors["weight_packed"], tensors["weight_scale"]
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scale = decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale
        whole = tensors.get("weight_global_scale")
        return dequantize(values, scale.float(), args=scheme.weights, global_scale=whole)
    if tensors["weight_scale"].is_floating_point():
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
    reader = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    return reader.decompress(tensors, scheme)["weight"].float()


def _as_modules(tensors, dtype):
    """A module for each matrix, as llmcompressor makes of a layer's experts too."""
    root = nn.Module()
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight"):
            *parents, leaf, _ = name.split(".")
            parent = root
            for each in parents:
                if not hasattr(parent, each):
                    parent.add_module(each, nn.Module())
                parent = getattr(parent, each)
            module = nn.Embedding(1, 1) if "embed_tokens" in leaf else nn.Linear(1, 1, bias=False)
            module.weight = nn.Parameter(tensor.to(dtype))
            module.out_features, module.in_features = tensor.shape
            parent.add_module(leaf, module)
    return root


def _calibrate(module):
    """By the least and greatest weight of each group, as llmcompressor's plainest observer does."""
    args, weight = module.quantization_scheme.weights, module.weight
    by_output = (1, args.group_size or weight.shape[1])
    rows, columns = args.block_structure or (
        weight.shape if args.strategy == "tensor" else by_output
    )
    padded = F.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = None
    if hasattr(module, "weight_global_scale"):
        whole = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.copy_(whole)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.copy_(torch.full(parameter.shape, 0.0 if "zero" in name else 0.03))


def fine_grained_fp8(source, folder, config, scale_dtype=None):
    """By transformers' quantiser and dequantiser, which take only whole blocks."""
    block, exponents = config.get("weight_block_size"), config.get("scale_fmt", "float")
    settings = SimpleNamespace(weight_block_size=block, scale_fmt=exponents)
    quantizer = SimpleNamespace(quantization_config=settings)
    quantised, dequantised = {}, {}
    for name, weight in projections(source).items():
        rows, columns = weight.shape[-2:]
        padding = (0, -columns % block[1], 0, -rows % block[0]) if block else (0, 0)
        padded = F.pad(weight, padding)
        (_, codes), (scale_name, scales) = Fp8Quantize(quantizer).convert({name: padded}).items()
        scales = scales.to(scale_dtype or scales.dtype)
        wide = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        dequantised[name] = wide[..., :rows, :columns]
        quantised[name] = codes[..., :rows, :columns]
        quantised[scale_name] = scales if block or weight.ndim > 2 else scales.squeeze()
        if config.get("activation_scheme") == "static":
            static = scale_name.replace("weight_", "").replace("scale_inv", "activation_scale")
            quantised[static] = torch.full(weight.shape[:-2], 0.03, dtype=scales.dtype)
    return save_pair(source, folder, quantised, dequantised, config)


def gpt_oss_mxfp4(source, folder, config):
    """Random codes and scales, as transformers reads them. Its quantiser needs a GPU."""
    generator = torch.Generator().manual_seed(0)
    quantised, dequantised = {}, {}
    for name, weight in stored_tensors(source).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            quantised |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            dequantised[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return save_pair(source, folder, quantised, dequantised, config)


def edit_quantization(folder, **changes):
    said = json.loads((Path(folder) / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=said | changes)


def assert_loads_exactly(pair):
    """With PyTorch's products, which round no activation."""
    checkpoint = open_checkpoint(str(pair.quantised), WorkerSettings())
    ops = _RecordingOps()
    quantized = dict.fromkeys([Kernel.QUANTIZED_LINEAR, Kernel.QUANTIZED_EXPERTS], ops)
    mixed = mix_ops(dict.fromkeys(Kernel, fastest_ops(CPU)) | quantized)
    model = load_model(checkpoint, mixed, CPU, torch.float32, Group.single())
    assert ops.forms
    assert ops.forms <= format_of(checkpoint).forms, "the start-up check would miss a form"
    assert_matches(reference_model(pair.dequantised), model)
    return ops.forms


class _RecordingOps(TorchQuantizedOps):
    def __init__(self):
        self.forms = set()

    def prepare_quantized_linear(self, parts, *rest):
        self.forms |= {part.form for part in parts if not isinstance(part, torch.Tensor)}
        return super().prepare_quantized_linear(parts, *rest)

    def prepare_quantized_experts(self, experts, *rest):
        experts = list(experts)
        self.forms |= {matrix.form for expert in experts for matrix in expert}
        return super().prepare_quantized_experts(experts, *rest)
