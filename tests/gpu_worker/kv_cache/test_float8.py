"""`--kv-cache-dtype fp8` through whole engines, against transformers with a cache that rounds."""

import logging
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
)
from transformers import DynamicCache

from gpu_worker.distributed.group import Group
from gpu_worker.startup.report import check_kernels
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support import logits
from tests.support.checkpoints import edit_config, edit_weights, reference_model, write_checkpoint
from tests.support.draft_heads import write_eagle3, write_with_mtp
from tests.support.driving import Driver, load, load_with_graphs, random_prompts
from tests.support.journeys import JOURNEYS
from tests.support.replicas import start

E4M3 = torch.float8_e4m3fn
FP8 = {"kv_cache_dtype": "fp8", "num_gpu_blocks_override": 2048}
DRAFTING = FP8 | {"spec_method": "ngram", "spec_tokens": 3}
LAYER = "model.layers.1.self_attn"
slow = pytest.mark.slow


class RoundingCache(DynamicCache):
    def __init__(self, model, dtype, scales):
        super().__init__(config=model.config)
        self.rounded_to, self.scales = dtype, scales

    def update(self, keys, values, layer, *args, **kwargs):
        largest = torch.finfo(self.rounded_to).max
        rounded = (
            (x / scale).clamp(-largest, largest).to(self.rounded_to).float() * scale
            for x, scale in zip((keys, values), self.scales.get(layer, (1, 1)), strict=True)
        )
        return super().update(*rounded, layer, *args, **kwargs)


def rounding(folder, scales=None, dtype=E4M3):
    """transformers' logits for a text. `scales` are those of keys and values, by layer."""
    model = reference_model(folder)
    return lambda text: (
        model(text, past_key_values=RoundingCache(model, dtype, scales or {})).logits
    )


@torch.inference_mode()
def assert_matches(engine, reference, **driving):
    """A last bit may send an element to the next float8 value, so some texts are only near."""
    prompts = random_prompts(range(5, 17))
    answers = Driver(engine, **driving).generate(prompts, Sampling(max_tokens=6, logprobs=20))
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        text, got = torch.tensor([prompt + answer.token_ids[:-1]]), answer.logprobs
        expected = reference(text)[0, len(prompt) - 1 :].log_softmax(-1).numpy()
        errors.append(abs(got.top - np.take_along_axis(expected, got.top_ids, 1)).max())
    assert np.median(errors) < 3e-4 and max(errors) < 0.5, errors
    return answers


def calibrate(folder):
    """Gives layer 1 scales for each head, so small that many elements are beyond the range."""
    keys, values = torch.tensor([[0.003, 0.011], [0.017, 0.002]]).view(2, 2, 1, 1)
    edit_weights(folder, add={f"{LAYER}.k_scale": keys.clone(), f"{LAYER}.v_scale": values.clone()})
    return {1: (keys, values)}


@pytest.fixture(
    scope="module",
    params=[
        "gemma4_text",  # windows, two sizes of head, and layers that share a cache
        "deepseek_v3",
        pytest.param("qwen3_next", marks=slow),
        pytest.param("gpt_oss", marks=slow),
        pytest.param("gemma4", marks=slow),  # keys serve as values
    ],
)
def model(request, tmp_path_factory):
    folder, scales = write_checkpoint(tmp_path_factory.mktemp("model"), request.param), None
    if request.param == "deepseek_v3":
        stored = {f"{LAYER}.k_scale": torch.tensor(0.002), f"{LAYER}.v_scale": torch.tensor(0.005)}
        edit_weights(folder, add=stored)
        scales = {1: (0.005, 0.005)}
    elif request.param != "gemma4":
        scales = calibrate(folder)
    return SimpleNamespace(folder=folder, reference=rounding(folder, scales))


@pytest.fixture(scope="module")
def runner(model):
    with closing(load(model.folder, kernel_check="strict", **DRAFTING)) as runner:
        yield runner


def test_logits_are_those_of_transformers_with_a_rounding_cache(runner, model):
    assert_matches(runner, model.reference)


@pytest.mark.parametrize("journey", JOURNEYS, ids=lambda journey: journey.__name__)
def test_no_journey_changes_a_token(runner, model, journey):
    """Against the text in other chunks. The native kernels then round every element alike."""
    plain = logits.load(model.folder, kv_dtype=E4M3)

    def reference(text, use_cache):
        return SimpleNamespace(logits=torch.stack(logits.paged_logits([plain], text.tolist())))

    journey(runner, reference)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_in_padded_graphs(model, device):
    with closing(load_with_graphs(model.folder, device, **DRAFTING)) as runner:
        assert_matches(runner, model.reference, max_num_batched_tokens=7)


@slow
def test_at_tensor_2_by_pipeline_2(tmp_path):
    reference = rounding(tmp_path, calibrate(write_checkpoint(tmp_path)))
    with closing(start(tmp_path, tensor=2, stages=2, **FP8)) as replica:
        assert_matches(replica, reference)


def test_ranks_that_share_a_head_share_its_scales(tmp_path):
    keys, values = calibrate(write_checkpoint(tmp_path))[1]
    for rank, head in enumerate([0, 0, 1, 1]):
        stage = logits.load(tmp_path, Group(rank=rank, tp_size=4), kv_dtype=E4M3)
        assert stage.cache_specs[1].scales == ((keys[head].item(),), (values[head].item(),))


def test_a_checkpoint_that_compressed_tensors_calibrated(tiny_folder, tmp_path):
    """The library names and shapes the scales, writes the config, and rounds its own cache."""
    model = reference_model(tiny_folder)
    scheme = QuantizationArgs(num_bits=8, type="float", strategy="attn_head")
    config = QuantizationConfig(config_groups={}, kv_cache_scheme=scheme)
    apply_quantization_config(model, config, show_progress=False)
    stored = {name: each.data for name, each in model.named_parameters() if "_scale" in name}
    for seed, scales in enumerate(stored.values()):
        scales.uniform_(0.002, 0.02, generator=torch.Generator().manual_seed(seed))
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, add=stored)
    ModelCompressor.from_pretrained_model(model).update_config(tmp_path)
    with closing(load(tmp_path, **FP8)) as runner:
        assert_matches(runner, lambda text: model(text).logits)


def test_a_large_bias_of_the_keys_is_warned_of(tmp_path, caplog):
    name = f"{LAYER}.k_proj.bias"
    edit_weights(write_checkpoint(tmp_path, "qwen2"), add={name: torch.linspace(-300, 1, 32)})
    logits.load(tmp_path)
    logits.load(tmp_path, kv_dtype=E4M3)
    [warning] = (each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert warning.startswith(f"{name} reaches 300,")


def test_e5m2_matches_transformers_with_a_rounding_cache(tiny_folder):
    with closing(load(tiny_folder, kv_cache_dtype="fp8_e5m2")) as runner:
        assert_matches(runner, rounding(tiny_folder, dtype=torch.float8_e5m2))


def test_the_transformers_backend_takes_a_float8_cache(tmp_path):
    scales = calibrate(write_checkpoint(tmp_path, "starcoder2", sliding_window=6))
    with closing(load(tmp_path, **FP8)) as runner:
        assert_matches(runner, rounding(tmp_path, scales))


@slow
@pytest.mark.parametrize("method", ["draft_model", "mtp", "eagle3"])
def test_whatever_drafts_has_a_float8_cache_too(tmp_path, method):
    folder = write_with_mtp(tmp_path, "glm4_moe")
    drafter = write_eagle3(tmp_path / "head") if method == "eagle3" else folder
    settings = FP8 | {
        "spec_method": method,
        "spec_model": None if method == "mtp" else str(drafter),
    }
    with closing(load(folder, kernel_check="strict", **settings)) as runner:
        answers = assert_matches(runner, rounding(folder), drafts=[3, 1])
        caches = runner.speculator.drafter.model_forward.pool.caches
        assert {cache.keys.dtype for cache in caches} == {E4M3}
    assert all(answer.drafted for answer in answers)
    assert method != "draft_model" or all(each.accepted == each.drafted for each in answers)


def test_it_halves_a_block_and_changes_the_identity(tiny_folder, caplog):
    def describe(kind):
        settings = {"kv_cache_dtype": kind, "dtype": "bfloat16", "enforce_eager": True}
        with closing(load(tiny_folder, **settings)) as runner:
            return runner.spec.model.identity, runner.model_forward.pool._memory.shape[1]

    with caplog.at_level(logging.INFO, "gpu_worker"):
        auto, fp8, e4m3, e5m2 = map(describe, ("auto", "fp8", "fp8_e4m3", "fp8_e5m2"))
    assert fp8 == e4m3 and len({auto[0], fp8[0], e5m2[0]}) == 3
    assert auto[1] == 2 * fp8[1] == 2 * e5m2[1]
    assert caplog.text.count("The KV cache is float8_e4m3fn. Its scale is 1 in 3 of") == 2


@slow
def test_octavo_check_runs_its_cases_over_the_float8_cache(tiny_folder):
    def bytes_read(kind):
        rows = check_kernels(str(tiny_folder), WorkerSettings(device="cpu", kv_cache_dtype=kind))
        return next(row.outcome.bytes_read for row in rows if "long context" in row.outcome.case)

    assert bytes_read("auto") == 4 * bytes_read("fp8")


@pytest.fixture
def scales_of(tiny_folder, tmp_path):
    """Those of layer 1, in a checkpoint with these tensors beside it."""

    def scales_of(stored, kv_dtype=E4M3, **config):
        shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
        edit_weights(tmp_path, add={f"{LAYER}.{k}": torch.tensor(v) for k, v in stored.items()})
        edit_config(tmp_path, **config)
        return logits.load(tmp_path, kv_dtype=kv_dtype).cache_specs[1].scales

    return scales_of


@pytest.mark.parametrize(
    ("stored", "keys", "values"),
    [
        ({"k_scale": [2.0], "v_scale": [3.0], "q_scale": [5.0]}, 2, 3),
        ({"k_proj.k_scale": 2.0, "v_proj.v_scale": 3.0}, 2, 3),
        ({"attn.k_scale": 2.0, "attn.v_scale": 3.0}, 2, 3),
        ({"kv_scale": 2.0}, 2, 2),
        ({"k_scale": 2.0}, 2, 1),
    ],
)
def test_each_tools_names_for_the_scales(scales_of, stored, keys, values):
    assert scales_of(stored) == ((keys, keys), (values, values))


@pytest.mark.parametrize(("algorithm", "scale"), [("FP8", 2), ("NVFP4", 1)])
def test_scales_for_another_type_of_cache_are_not_used(scales_of, algorithm, scale):
    said = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": algorithm}}
    assert scales_of({"kv_scale": 2.0}, name="hf_quant_config.json", **said)[0] == (scale, scale)


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        (0.0, "holds 0, and a scale"),
        ([1.0, -1.0], "holds -1, and a scale"),
        (torch.nan, "holds nan, and a scale"),
        (torch.inf, "holds inf, and a scale"),
        ([1.0] * 3, "holds 3 scales"),
        ([], "holds 0 scales"),
    ],
)
def test_a_bad_scale_is_named_unless_it_is_not_used(scales_of, scale, reason):
    with pytest.raises(StartupError, match=f"{LAYER}.v_scale {reason}"):
        scales_of({"v_scale": scale})
    assert scales_of({"v_scale": scale}, kv_dtype=None) is None
