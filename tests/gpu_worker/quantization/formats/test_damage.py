"""A tensor that is damaged, or that the config does not describe, gets an error that names it."""

import json
import shutil
from functools import cache, partial

import pytest
import torch

from octavo_core.errors import StartupError
from tests.support import quantizers
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.logits import load, paged_logits, random_texts
from tests.support.published import quantized as published
from tests.support.quantizers import (
    Pair,
    assert_loads_exactly,
    compressed_tensors,
    quantization_of,
    scheme,
    stored_tensors,
)

UP = "model.layers.0.mlp.up_proj"
STACK = "model.layers.0.mlp.experts.down_proj"
WRITERS = {
    "fp8": partial(quantizers.fine_grained_fp8, config=published.DEEPSEEK_V3),
    "int4": lambda *at: compressed_tensors(*at, scheme("W4A16", group_size=32)),
    "int4 in bytes": lambda *at: compressed_tensors(*at, scheme("W4A8", group_size=32) | BYTES),
    "nvfp4": lambda *at: compressed_tensors(*at, scheme("NVFP4")),
    "gptq": partial(quantizers.in_activation_order, layout="gptq"),
    "mxfp4": partial(quantizers.gpt_oss_mxfp4, config=published.GPT_OSS),
}
BYTES = {"format": "int-quantized"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @cache
    def source(family):
        sizes = quantizers.SIZES | {"num_hidden_layers": 1}
        return write_checkpoint(tmp_path_factory.mktemp(family), family, **sizes)

    @cache
    def write(kind):
        family = "gpt_oss" if kind == "mxfp4" else "llama"
        return WRITERS[kind](source(family), tmp_path_factory.mktemp("pair"))

    return write


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals(kind).quantised, tmp_path / "model")


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


def added(tensor):
    return lambda _: tensor


@pytest.mark.parametrize(
    ("kind", "name", "change", "cause"),
    [
        (
            "fp8",
            f"{UP}.weight_scale_inv",
            lambda t: t[:1],
            "shape [1, 1], but config.json calls for [2, 1]",
        ),
        ("fp8", f"{UP}.weight_scale_inv", filled(torch.inf), "holds NaN or infinity"),
        ("fp8", f"{UP}.weight_scale_inv", None, "lacks"),
        ("fp8", f"{UP}.weight", filled(torch.nan), "holds NaN"),
        ("fp8", f"{UP}.weight", filled(-torch.nan), "holds NaN"),
        (
            "fp8",
            f"{UP}.weight",
            lambda t: t.to(torch.float8_e5m2),
            "float8_e5m2, not float8_e4m3fn",
        ),
        ("fp8", f"{UP}.pre_quant_scale", added(torch.ones(96)), "has no place"),
        ("fp8", f"{UP}.lora_A", added(torch.ones(4, 96)), "has no place"),
        ("fp8", "lm_head.weight_scale", added(torch.ones(1)), "stored as floats"),
        ("int4", f"{UP}.weight_packed", None, "lacks"),
        ("int4", f"{UP}.weight_scale", lambda t: t.T, "has shape [3, 160]"),
        ("int4", f"{UP}.weight_shape", lambda t: t - 1, "is [159, 95]"),
        ("int4", f"{UP}.weight_zero_point", added(torch.ones(160, 3).char()), "symmetric"),
        ("int4 in bytes", f"{UP}.weight", filled(8), "more than 4 bits"),
        ("nvfp4", f"{UP}.weight_scale", lambda t: t.view(torch.uint8), "stored as uint8"),
        ("nvfp4", f"{UP}.weight_global_scale", filled(0), "holds NaN or infinity"),
        ("nvfp4", f"{UP}.weight_global_scale", None, "lacks"),
        ("gptq", f"{UP}.g_idx", filled(1), "does not give each group 32 inputs"),
        ("gptq", f"{UP}.g_idx", None, "lacks"),
        ("gptq", f"{UP}.qweight", lambda t: t.reshape(6, 320), "has shape [6, 320]"),
        ("gptq", f"{UP}.qzeros", lambda t: t.short(), "int16, not int32"),
        ("gptq", f"{UP}.bias", filled(1), "has no place"),
        ("mxfp4", f"{STACK}_scales", filled(255), "holds NaN or infinity"),
        ("mxfp4", f"{STACK}_scales", None, "lacks"),
        ("mxfp4", f"{STACK}_blocks", lambda t: t[:4], "calls for [5, 96, 5, 16]"),
    ],
)
def test_the_error_names_the_tensor(copy_of, kind, name, change, cause):
    folder = copy_of(kind)
    changed = change and {name: change(stored_tensors(folder).get(name)).contiguous()}
    edit_weights(folder, drop=[name], add=changed)
    with pytest.raises(StartupError) as caught:
        load(folder)
    assert name in str(caught.value)
    assert cause in str(caught.value)


def test_scales_of_activations_and_zeros_that_are_zero_change_nothing(originals, copy_of):
    folder, one = copy_of("int4"), torch.ones(1)
    extra = {f"{UP}.{part}": one.clone() for part in ("input_scale", "output_scale")}
    edit_weights(folder, add=extra | {f"{UP}.weight_zero_point": torch.zeros(160, 3).char()})
    assert_loads_exactly(Pair(folder, originals("int4").dequantised))


def test_the_files_have_the_last_word_on_what_is_quantised(originals, copy_of):
    folder, floats = copy_of("fp8"), originals("fp8").dequantised
    weight = {f"{UP}.weight": stored_tensors(floats)[f"{UP}.weight"]}
    edit_weights(folder, drop=[f"{UP}.weight_scale_inv"], add=weight)
    edit_config(folder, quantization_config=published.DEEPSEEK_V3 | {"ignored_layers": ["q_proj"]})
    assert_loads_exactly(Pair(folder, floats))


def test_gptq_that_calls_itself_symmetric_keeps_zero_points_that_are_not(originals, copy_of):
    folder = copy_of("gptq")
    before = paged_logits([load(folder)], random_texts([5]))
    said = quantization_of(folder) | {"sym": True}
    edit_config(folder, drop=["quantization_config"])
    (folder / "quantize_config.json").write_text(json.dumps(said))
    torch.testing.assert_close(paged_logits([load(folder)], random_texts([5])), before)


@pytest.mark.parametrize("word", [0x77777777, 0x88888888, 0], ids=hex)
def test_symmetric_gptq_has_its_zero_in_the_middle_whatever_fills_qzeros(copy_of, word):
    folder, texts = copy_of("gptq"), random_texts([5])
    zeros = {name: t for name, t in stored_tensors(folder).items() if name.endswith("qzeros")}

    def logits(word, **said):
        full = {name: torch.full(t.shape, word).int() for name, t in zeros.items()}
        edit_weights(folder, add=full)
        edit_config(folder, quantization_config=quantization_of(folder) | said)
        return paged_logits([load(folder)], texts)

    expected = logits(0x77777777, sym=False)
    torch.testing.assert_close(logits(word, sym=True), expected)
