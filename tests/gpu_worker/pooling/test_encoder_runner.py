"""Small random encoders against transformers, which reads each prompt alone."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from gpu_worker.kernels.native.launcher import Launcher
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.pooling.encoder_replay import EncoderReplay
from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.startup.report import check_kernels
from octavo_core.errors import StartupError
from octavo_core.protocol.request import End, Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import SIZES, edit_config, edit_weights, randomize
from tests.support.driving import random_prompts
from tests.support.encoders import last_updates, load, pool
from tests.support.marks import each_device

FAMILIES = ["bert", "roberta", "xlm-roberta"]
PADDING = 1
# The longest fills RoBERTa's table of positions. The last holds the token that it does not count.
PROMPTS = [*random_prompts([1, 254, 7, 33, 2, 150]), [5, PADDING, PADDING, 9, 4]]
SEGMENTS = [0, 100, 6, 1, 0, 70, 2]


def write(folder, family="bert", auto_class=AutoModel, **config):
    """Gives the model that it has saved."""
    sizes = SIZES | {"pad_token_id": PADDING, "num_labels": 1} | config
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(family, **sizes)).eval()
    with torch.no_grad():
        randomize(model)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def outputs(model, segments=None):
    for prompt, second in zip(PROMPTS, segments or [0] * len(PROMPTS), strict=True):
        types = torch.arange(len(prompt)) >= (second or len(prompt))
        yield model(input_ids=torch.tensor([prompt]), token_type_ids=types[None].long())[0][0]


def means(model):
    return np.stack([hidden.mean(0) for hidden in outputs(model.base_model)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, means(write(folder))


@each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_match_transformers(tmp_path, family, device):
    expected = means(write(tmp_path, family))
    assert_close(pool(load(tmp_path, device=device), PROMPTS), expected)


@each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_of_pairs_match_transformers(tmp_path, family, device):
    model = write(tmp_path, family, AutoModelForSequenceClassification)
    scores = pool(load(tmp_path, device=device), PROMPTS, SEGMENTS)
    assert_close(scores, np.stack(list(outputs(model, SEGMENTS))))


def test_a_model_with_one_token_type_gives_it_to_both_texts(tmp_path):
    model = write(tmp_path, "xlm-roberta", AutoModelForSequenceClassification, type_vocab_size=1)
    assert_close(pool(load(tmp_path), PROMPTS, SEGMENTS), np.stack(list(outputs(model))))


@pytest.mark.parametrize("layers", [1, 3])
def test_first_tokens_match_though_the_last_layer_computes_no_others(tmp_path, layers):
    model = write(tmp_path, num_hidden_layers=layers)
    engine = load(tmp_path, pooler_config={"pooling_type": "CLS"})
    assert_close(pool(engine, PROMPTS), np.stack([hidden[0] for hidden in outputs(model)]))


def test_gelu_by_tanh_is_not_taken_for_the_exact_one(tmp_path, bert):
    expected = means(write(tmp_path, hidden_act="gelu_new"))
    assert abs(expected - bert[1]).max() > 1e-4
    assert_close(pool(load(tmp_path), PROMPTS), expected)


def test_an_old_checkpoint_with_a_language_models_head_embeds(tmp_path):
    expected = means(write(tmp_path, "bert", AutoModelForMaskedLM))
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    assert "bert.embeddings.LayerNorm.gamma" in old
    old["bert.embeddings.position_ids"] = torch.arange(256)[None]
    save_file(old, tmp_path / "model.safetensors")
    assert_close(pool(load(tmp_path), PROMPTS), expected)


def test_a_text_has_the_same_bits_alone_and_in_any_crowd(bert):
    engine = load(bert[0])
    alone = np.concatenate([pool(engine, [prompt]) for prompt in PROMPTS])
    np.testing.assert_array_equal(pool(engine, PROMPTS), alone)
    small = load(bert[0], max_num_batched_tokens=256, max_num_seqs=3)
    np.testing.assert_array_equal(pool(small, PROMPTS[::-1]), alone[::-1])


@each_device
@pytest.mark.parametrize(
    "flags",
    [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "int8"}],
    ids=lambda flags: str(*flags.values()),
)
def test_narrower_numbers_pass_the_check_and_keep_the_direction(bert, flags, device):
    folder, expected = bert
    vectors = pool(load(folder, device=device, kernel_check="strict", **flags), PROMPTS)
    assert vectors.dtype == np.float32 and abs(vectors - expected).max() > 1e-4
    assert torch.cosine_similarity(torch.tensor(vectors), torch.tensor(expected)).min() > 0.999


@pytest.mark.parametrize("pooling", ["MEAN", "CLS"])
def test_a_step_is_one_native_call_with_the_bits_of_an_eager_one(bert, monkeypatch, pooling):
    flags = {"pooler_config": {"pooling_type": pooling}}
    expected, engine = (
        pool(load(bert[0], enforce_eager=True, **flags), PROMPTS),
        load(bert[0], **flags),
    )
    monkeypatch.setattr(Launcher, "launch", None)
    np.testing.assert_array_equal(pool(engine, PROMPTS), expected)


def test_a_wrong_replay_is_found_at_start_and_given_up(bert, monkeypatch):
    right = EncoderReplay.__call__
    monkeypatch.setattr(EncoderReplay, "__call__", lambda *given: right(*given) + 1)
    engine = load(bert[0], kernel_check="step-down")
    assert engine.spec.step_downs == {"replay": "eager steps"}
    assert_close(pool(engine, PROMPTS), bert[1])


def test_pytorch_serves_without_a_compiler(bert, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    engine = load(bert[0], kernel_check="step-down")
    assert engine.spec.step_downs["kernels"] == "PyTorch"
    assert_close(pool(engine, PROMPTS), bert[1])


FAULTS = {
    "layer_norm": lambda x, residual, weight, bias, eps: (x, residual, weight, bias * 0, eps),
    "gelu": lambda x, approximate: (x, not approximate),
    "encoder_attention": lambda queries, keys, values, *rows: (queries, values, keys, *rows),
}


@pytest.mark.parametrize("method", FAULTS)
def test_a_wrong_kernel_is_found_at_start_and_replaced(bert, monkeypatch, method):
    right = getattr(NativeOps, method)
    monkeypatch.setattr(NativeOps, method, lambda ops, *given: right(ops, *FAULTS[method](*given)))
    engine = load(bert[0], kernel_check="step-down")
    assert engine.spec.step_downs["encoder"] == "PyTorch"
    assert_close(pool(engine, PROMPTS), bert[1])


@pytest.mark.slow
def test_octavo_check_runs_the_kernels_that_an_encoder_calls(bert):
    rows = list(check_kernels(str(bert[0]), WorkerSettings(device="cpu")))
    assert {str(row.kernel) for row in rows} == {"linear", "embedding", "encoder"}
    assert {row.outcome.problem for row in rows} == {None}


def spoil(folder, name, row):
    tensor = load_file(folder / "model.safetensors")[name].clone()
    tensor[row] = torch.nan
    edit_weights(folder, add={name: tensor})


@each_device
def test_output_that_is_not_finite_fails_only_its_own_text(tmp_path, device):
    write(tmp_path)
    prompts = [[3, 4, 5], [3, 43, 5], [6] * 40]  # no step at start has that token
    expected = pool(load(tmp_path), prompts)
    spoil(tmp_path, "embeddings.word_embeddings.weight", 43)
    first, broken, last = last_updates(load(tmp_path, device=device, max_model_len=40), prompts)
    assert (broken.end, broken.pooled) == (End.FAILED, None) and "not finite" in broken.error
    assert_close(np.stack([first.pooled, last.pooled]), expected[::2])


def test_a_weight_that_breaks_every_text_is_named_at_start(tmp_path):
    write(tmp_path)
    spoil(tmp_path, "encoder.layer.1.output.dense.weight", 5)
    with pytest.raises(StartupError, match=r"NaN or infinity: encoder\.layer\.1\.output"):
        load(tmp_path)


def test_a_step_reports_its_time_and_no_tokens(bert):
    engine = load(bert[0])
    step = engine.launch(dummy_plan(engine.spec, Sampling(max_tokens=1), [0, 0], [3, 9]))
    assert step.done()
    result = step.result()
    assert (result.counts.tolist(), len(result.token_ids), *result.pooled) == ([0, 0], 0, 0, 1)
    assert result.device_seconds > 0 and result.idle_seconds > 0


def test_the_budget_grows_to_hold_the_longest_text(tmp_path):
    write(tmp_path, "roberta", max_position_embeddings=5002, num_hidden_layers=1)
    spec = load(tmp_path, load_format="dummy").spec
    assert spec.model.max_model_len == spec.max_num_batched_tokens == 5000


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"max_num_batched_tokens": 255}, "--max-num-batched-tokens 255"),
        ({"max_model_len": 257}, "--max-model-len 257"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"num_gpu_blocks_override": 9}, "--num-gpu-blocks-override"),
        ({"quantization": "awq"}, "--quantization awq"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_name(bert, flags, named):
    with pytest.raises(StartupError, match=named):
        load(bert[0], **flags)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"num_attention_heads": 7}, "7 heads"),
        ({"num_hidden_layers": 2}, "holds encoder.layer.2."),
        ({"num_hidden_layers": 4}, "lacks encoder.layer.3."),
        ({"model_type": "roberta", "pad_token_id": None}, "pad_token_id is None"),
    ],
)
def test_a_config_that_would_give_other_vectors_is_refused(tmp_path, changes, named):
    write(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=re.escape(named)):
        load(tmp_path)
