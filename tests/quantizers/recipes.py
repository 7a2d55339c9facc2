"""Runs in the tools' environment: `recipes.py TOOL FOLDER` quantises FOLDER/dense and FOLDER/moe.

Each recipe leaves a checkpoint in FOLDER/TOOL/RECIPE. Beside it, `read_back.pt` has the weights
that the tool itself reads from that checkpoint, in float32.
"""

import copy
import json
import os
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 160
SAMPLES = torch.randint(VOCABULARY, (8, 64), generator=torch.Generator().manual_seed(0))


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def load(source, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def modules(folder, part):
    """The tensors of each module that has this one."""
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for name in [key.removesuffix(f".{part}") for key in tensors if key.endswith(f".{part}")]:
        own = {k: v for k, v in tensors.items() if k.rpartition(".")[0] == name}
        yield name, {key.rpartition(".")[2]: value for key, value in own.items()}


def save_read_back(folder, weights):
    named = {f"{name}.weight": weight.float().contiguous() for name, weight in weights.items()}
    torch.save(named, folder / "read_back.pt")


def llmcompressor(dense, moe, out):
    """Its reader is compressed-tensors, which the test has too. Its AWQ needs a GPU."""
    from datasets import Dataset
    from llmcompressor import model_free_ptq, oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier, SpinQuantModifier

    floats = ["lm_head", r"re:.*mlp\.gate$"]

    def groups(modifier, symmetric):
        weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": symmetric}
        return modifier(
            config_groups={"g": {"targets": ["Linear"], "weights": weights}}, ignore=floats
        )

    def preset(scheme, **more):
        return QuantizationModifier(targets="Linear", scheme=scheme, ignore=floats, **more)

    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    recipes = {
        "gptq": (dense, [groups(GPTQModifier, True)]),
        "asymmetric-moe": (moe, [groups(QuantizationModifier, False)]),
        "smoothquant": (dense, [SmoothQuantModifier(), preset("W8A8")]),
        "static-fp8": (dense, [preset("FP8", kv_cache_scheme=cache)]),
        "rotated": (
            dense,
            [
                SpinQuantModifier(rotations=["R1", "R2"], transform_block_size=32),
                preset("FP8_DYNAMIC"),
            ],
        ),
        "nvfp4-moe": (moe, [preset("NVFP4")]),
        "mxfp4-moe": (moe, [preset("MXFP4A16")]),
    }
    data = Dataset.from_dict({"input_ids": SAMPLES, "attention_mask": torch.ones_like(SAMPLES)})
    for name, (source, recipe) in recipes.items():
        model = load(source)
        oneshot(model=model, processor=tokenizer(), recipe=recipe, dataset=data)
        model.save_pretrained(out / name, save_compressed=True)
    ignore = [*floats, "model.embed_tokens"]
    model_free_ptq(moe, out / "blocks-moe", scheme="FP8_BLOCK", ignore=ignore, device="cpu")


def gptqmodel(dense, moe, out):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores its default is too few for itself
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    dynamic = {r"-:.*\.0\..*k_proj": {}, r"+:.*\.1\.mlp\..*": {"bits": 8, "group_size": 32}}
    recipes = {
        "act-order": (dense, {"desc_act": True, "sym": False}),
        "v2": (dense, {"format": "gptq_v2", "sym": False, "lm_head": True}),
        "8-bit-by-output": (dense, {"bits": 8, "group_size": -1, "act_group_aware": False}),
        "dynamic": (dense, {"dynamic": dynamic}),
        "act-order-moe": (moe, {"desc_act": True}),
    }
    data = [{"input_ids": ids[None], "attention_mask": torch.ones(1, len(ids))} for ids in SAMPLES]
    for name, (source, settings) in recipes.items():
        tokenizer().save_pretrained(source)
        settings = {"bits": 4, "group_size": 64, "offload_to_disk": False} | settings
        model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", **settings))
        model.quantize(data, backend=BACKEND.TORCH)
        model.save(str(out / name))
        saved = GPTQModel.load(
            str(out / name), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16
        )
        weights = {}
        for module, layer in saved.model.named_modules():
            if hasattr(layer, "qweight"):
                layer.scales = layer.scales.float()
                weights[module] = layer.dequantize_weight().T
        save_read_back(out / name, weights)


def import_awq():
    """Its `__init__` needs an older transformers, which its packer does not."""
    package = sys.modules["awq"] = types.ModuleType("awq")
    package.__path__ = [str(Path(find_spec("torch").origin).parents[1] / "awq")]


def read_back_awq(folder):
    from awq.utils.packing_utils import dequantize_gemm

    weights = {}
    for name, stored in modules(folder, "qweight"):
        codes, scales = stored["qweight"], stored["scales"].float()
        group = len(codes) // len(scales)
        weights[name] = dequantize_gemm(codes, stored["qzeros"], scales, 4, group).T
    save_read_back(folder, weights)


def autoawq(dense, moe, out):
    import_awq()
    from awq.modules.linear.gemm import WQLinear_GEMM

    model = load(dense, torch.float16)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and "0.self_attn.o_proj" not in name:
            low, high = layer.weight.detach().unflatten(1, (-1, 64)).aminmax(dim=2)
            scales = (high - low) / 14  # a step to spare, since the packer does not clamp
            zeros = (-low / scales).ceil()
            packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
            model.model.set_submodule(name, packed)
    model.save_pretrained(out / "gemm")
    said = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    (out / "gemm" / "quant_config.json").write_text(json.dumps(said))  # as its first releases did
    read_back_awq(out / "gemm")


def auto_round(dense, moe, out):
    from auto_round import AutoRound
    from transformers import AutoRoundConfig

    mixed = {"model.layers.0.mlp.down_proj": {"bits": 8}, "k_proj": {"bits": 16}}
    mixed["model.layers.1.mlp.up_proj"] = {"group_size": 32}
    recipes = {
        "mixed": (dense, "auto_round", {"layer_config": mixed}),
        "asymmetric": (dense, "auto_round:gptqmodel", {"sym": False}),
        "as-gptq": (dense, "auto_gptq", {"layer_config": mixed}),
        "as-awq": (dense, "auto_awq", {}),
        "packed-as-awq": (dense, "auto_round:auto_awq", {"sym": False}),
        "moe": (moe, "auto_round", {}),
    }
    for name, (source, format, settings) in recipes.items():
        tool = AutoRound(
            load(source),
            tokenizer(),
            group_size=64,
            iters=0,
            disable_opt_rtn=True,
            device_map="cpu",
            **copy.deepcopy(settings),
        )
        tool.quantize_and_save(str(out / f"{name}.tmp"), format=format)
        [config] = (out / f"{name}.tmp").rglob("config.json")
        config.parent.rename(out / name)
    for name in ("mixed", "asymmetric", "as-gptq", "moe"):
        saved = AutoModelForCausalLM.from_pretrained(
            out / name, quantization_config=AutoRoundConfig(backend="torch"), dtype=torch.float16
        )
        layers = {
            module: each for module, each in saved.named_modules() if hasattr(each, "qweight")
        }
        save_read_back(
            out / name, {k: v.float()(torch.eye(v.infeatures)).T for k, v in layers.items()}
        )
    import_awq()
    for name in ("as-awq", "packed-as-awq"):
        read_back_awq(out / name)


def modelopt(dense, moe, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mixed = copy.deepcopy(mtq.W4A16_NVFP4_CFG)
    mixed["quant_cfg"] += [
        {
            "quantizer_name": f"*self_attn*{side}_quantizer",
            "cfg": {"num_bits": (4, 3), "axis": None},
        }
        for side in ("weight", "input")
    ]
    recipes = {
        "fp8": (dense, mtq.FP8_DEFAULT_CFG),
        "fp8-by-output": (dense, mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        "fp8-blocks": (dense, mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
        "int8": (dense, mtq.INT8_WEIGHT_ONLY_CFG),
        "mxfp8": (dense, mtq.MXFP8_DEFAULT_CFG),
        "mxfp4": (dense, mtq.MXFP4_DEFAULT_CFG),
        "nvfp4-moe": (moe, mtq.NVFP4_DEFAULT_CFG),
        "mixed-moe": (moe, mixed),
    }
    for name, (source, config) in recipes.items():
        model = load(source)
        mtq.quantize(model, config, lambda model: model(SAMPLES))
        export_hf_checkpoint(model, export_dir=out / name)
        stored = modules(out / name, "weight_scale")
        save_read_back(out / name, {module: _modelopt_weight(**each) for module, each in stored})


def _modelopt_weight(weight, weight_scale, weight_scale_2=None, **_):
    from modelopt.torch.export.quant_utils import QUANTIZATION_INT8_WO, from_quantized_weight
    from modelopt.torch.quantization import qtensor

    wide, shape = torch.float32, weight.shape
    if weight.dtype == torch.int8:
        return from_quantized_weight(weight, weight_scale, QUANTIZATION_INT8_WO, wide)
    if weight.dtype == torch.uint8:
        shape = torch.Size([shape[0], 2 * shape[1]])
        kind = qtensor.MXFP4QTensor if weight_scale_2 is None else qtensor.NVFP4QTensor
        blocks = {-1: shape[1] // weight_scale.shape[1]}
        return kind(shape, wide, weight).dequantize(
            scale=weight_scale, double_scale=weight_scale_2, block_sizes=blocks
        )
    if weight_scale.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(shape, wide, weight).dequantize(scale=weight_scale)
    if weight_scale.ndim > 1:
        scale, blocks = weight_scale.reshape(len(weight_scale), -1), {-1: 128, -2: 128}
        return qtensor.FP8QTensor(shape, wide, weight).dequantize(scale=scale, block_sizes=blocks)
    return qtensor.FP8QTensor(shape, wide, weight).dequantize(scale=weight_scale.reshape(-1, 1))


if __name__ == "__main__":
    tool, folder = sys.argv[1], Path(sys.argv[2])
    globals()[tool](folder / "dense", folder / "moe", folder / tool)
