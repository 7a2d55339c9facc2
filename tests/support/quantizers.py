"""Quantises small checkpoints with the formats' own libraries, which also say what they stand for.

Each function takes a checkpoint of floats and returns two folders: the quantised checkpoint, and
one of floats with the weights that the library reads back from it.
"""

import json
import re
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.quantization.formats import format_of
from tests.support.checkpoints import edit_config, edit_weights, reference_model
from tests.support.logits import logits_on_ranks, random_texts
from tests.support.opening import opened

# Widths that groups of 32 divide, though two or three ranks cut such a group.
SIZES = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160}
_NOT_PROJECTIONS = r".*(lm_head|\.gate\b|router|shared_expert_gate|vision|visual|projector)"
LEFT_AS_FLOATS = (f"re:{_NOT_PROJECTIONS}",)


class Pair(NamedTuple):
    quantised: Path
    dequantised: Path


def stored_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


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
        if not re.match(_NOT_PROJECTIONS, name) and "embed_tokens" not in name
    }


def scheme(preset, targets=("Linear",), **weights):
    """One of compressed-tensors' presets, with changes to its `weights`."""
    found = preset_name_to_scheme(preset, list(targets)).model_dump()
    return found | {"weights": found["weights"] | weights}


@torch.no_grad()
def compressed_tensors(source, folder, *groups, ignore=LEFT_AS_FLOATS, dtype=torch.bfloat16):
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


def awq(source, folder, config):
    """Random words, as compressed-tensors' converter of AutoAWQ's checkpoints reads them."""
    generator, group = torch.Generator().manual_seed(0), config["group_size"]
    converter = AutoAWQConverter(group_size=group)
    as_converted = QuantizationScheme(**scheme("W4A16_ASYM", group_size=group))
    as_converted.format = "pack-quantized"

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)

    quantised, dequantised = {}, {}
    for name, weight in projections(source).items():
        module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
        scales = (torch.rand(inputs // group, outputs, generator=generator) + 0.5) / 64
        own = {
            f"{module}.qweight": words(inputs, outputs // 8),
            f"{module}.qzeros": words(inputs // group, outputs // 8),
            f"{module}.scales": scales.half(),
        }
        quantised |= own
        converted = {key.rpartition(".")[2]: v for key, v in converter.process(own).items()}
        dequantised[name] = decompress(converted, as_converted)
    return save_pair(source, folder, quantised, dequantised, config)


def in_activation_order(source, folder, layout, bits=4):
    """Shuffles the inputs of what compressed-tensors rounds, and stores which group each is in.

    That library no longer does so itself, and GPTQ's layout is here our own transcription of it.
    `tests/quantizers/` has GPTQModel's files.
    """
    preset = scheme("W4A16_ASYM", group_size=32, num_bits=bits)
    plain = compressed_tensors(source, Path(folder) / "plain", preset)
    stored, weights = map(stored_tensors, plain)
    generator, quantised, dequantised = torch.Generator(), {}, {}
    for module in [key.removesuffix(".weight_packed") for key in stored if "_packed" in key]:
        packed, zeros, scales, shape = (
            stored[f"{module}.weight_{part}"] for part in ("packed", "zero_point", "scale", "shape")
        )
        # An expert's gate and up see the same inputs, so GPTQ gives them one order.
        generator.manual_seed(zlib.crc32(module.replace(".w3", ".w1").encode()))
        shuffle = torch.randperm(shape[1], generator=generator)
        packed = pack_to_int32(unpack_from_int32(packed, bits, shape)[:, shuffle], bits)
        groups = (shuffle // 32).int()
        own = {"weight_packed": packed, "weight_zero_point": zeros, "weight_scale": scales}
        own |= {"weight_g_idx": groups, "weight_shape": shape}
        if layout != "compressed-tensors":
            zeros = zeros - (0 if layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101)
            own = {"qweight": packed.T, "qzeros": zeros.T, "scales": scales.T, "g_idx": groups}
            if f"{module}.bias" not in stored:  # AutoGPTQ gave every layer one
                own["bias"] = torch.zeros(len(scales))
        quantised |= {f"{module}.{part}": tensor for part, tensor in own.items()}
        dequantised[f"{module}.weight"] = weights[f"{module}.weight"][:, shuffle]
    config = {"quant_method": "gptq", "checkpoint_format": layout, "bits": bits, "sym": False}
    config |= {"group_size": 32, "desc_act": True}
    if layout == "compressed-tensors":
        config = quantization_of(plain.quantised)
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return save_pair(source, folder, quantised, dequantised, config)


def quantization_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


@torch.inference_mode()
def assert_loads_exactly(pair, ranks=1):
    """With PyTorch's products, which round no activation."""
    [text], ops = random_texts([23]), _RecordingOps()
    found = logits_on_ranks(pair.quantised, text, ranks, ops=ops)
    assert ops.forms
    if ranks == 1:
        listed = format_of(opened(pair.quantised)).forms
        assert ops.forms <= listed, "the start-up check would miss a form"
    expected = reference_model(pair.dequantised)(torch.tensor([text]), use_cache=False).logits[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


class _RecordingOps(TorchOps):
    def __init__(self):
        super().__init__()
        self.forms = set()

    def prepare_quantized_linear(self, parts, *rest):
        self.forms |= {part.form for part in parts if not isinstance(part, torch.Tensor)}
        return super().prepare_quantized_linear(parts, *rest)

    def prepare_quantized_experts(self, experts, *rest):
        experts = list(experts)
        self.forms |= {matrix.form for expert in experts for matrix in expert}
        return super().prepare_quantized_experts(experts, *rest)
