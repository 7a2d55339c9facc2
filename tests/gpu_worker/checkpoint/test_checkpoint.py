"""Opening a folder: what is learnt from it, and what is refused in one sentence."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.checkpoint import fingerprint
from gpu_worker.checkpoint.overrides import overridden
from octavo import LLM, SamplingParams
from octavo_core.errors import StartupError
from tests.support.checkpoints import edit_config, edit_weights, reference_model, write_checkpoint
from tests.support.logits import assert_matches, load
from tests.support.opening import opened

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(folder, **settings)
    sentence = str(caught.value)
    assert sentence.endswith(".")
    assert "\n" not in sentence
    return sentence


def nudge_one_number(folder):
    weight = load_file(folder / "model.safetensors")[UP].clone()
    weight[40, 50] += 0.5
    edit_weights(folder, add={UP: weight})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal is false"),
        ({"model_type": "phi3", "is_causal": False}, "is_causal is false"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor of 8 numbers"),
        ({"rope_scaling": {"type": "novel", "factor": 2}}, "'novel' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta"),
        ({"rope_parameters": "yarn"}, "malformed"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 7.0}}}, "by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "novel"}, "novel"),
        ({"model_type": "nemotron_h", "mamba_num_heads": 64}, "has Mamba-2 layers"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "has sparse attention"),
        ({"text_config": {"indexer_budget": 2048}}, "has sparse attention"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "6 heads cannot share 4"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForTokenClassification"]}, "does not generate text"),
        ({"intermediate_size": 80}, "has shape [77, 96], but config.json calls for [80, 96]"),
        ({"num_hidden_layers": 4}, "lacks model.layers.3."),
        ({"num_hidden_layers": 2}, "holds model.layers.2."),
        ({"attention_bias": True}, "lacks model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"drop": [UP]}, f"lacks {UP}"),
        ({"drop": ["lm_head.weight"]}, "lacks lm_head.weight"),
        ({"add": {UP: torch.zeros(77, 96, dtype=torch.int8)}}, "stored as int8"),
        ({"add": {UP.replace("weight", "bias"): torch.ones(77)}}, "up_proj.bias, which has no"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(folder, edit, cause):
    edit_weights(folder, **edit)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "cannot be read as JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("generation_config.json", b"\xff", "cannot be read as JSON"),
        ("model.safetensors", None, "only safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "damaged"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, cause):
    (folder / name).unlink(missing_ok=True)
    if content is not None:
        (folder / name).write_bytes(content)
    assert cause in refusal(folder)
    assert name in refusal(folder)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({UP: "model-2.safetensors"}, "no model-2.safetensors"),
        ({UP: "../model.safetensors"}, "outside its folder"),
        (None, "no weight_map"),
    ],
)
def test_a_broken_index_is_refused(folder, weight_map, cause):
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert cause in refusal(folder)


def test_a_path_that_is_no_folder_is_refused(folder):
    assert "There is no file" in refusal(folder / "tiny-Q4_0.gguf")
    assert "give the folder" in refusal(folder / "config.json")
    assert "neither a folder nor a model name" in refusal(folder / "absent")
    assert "neither a folder nor a model name" in refusal("")


def test_weights_too_large_for_memory_are_one_sentence(folder):
    edit_config(folder, vocab_size=2**31 - 1, hidden_size=2**16, head_dim=16)
    assert "do not fit in the memory" in refusal(folder, load_format="dummy")


def test_eos_ids_of_the_generation_config_replace_those_of_the_config(folder):
    edit_config(folder, eos_token_id=7)
    assert opened(folder).eos_ids == (7,)
    edit_config(folder, name="generation_config.json", eos_token_id=[9, 2, 5000])
    assert reference_model(folder).generation_config.eos_token_id == [9, 2, 5000]
    assert opened(folder).eos_ids == opened(folder, generation_config="vllm").eos_ids == (2, 9)
    assert opened(folder, override_generation_config={"eos_token_id": 4}).eos_ids == (4,)


def test_sampling_defaults_come_from_the_generation_config(folder, caplog):
    assert opened(folder).sampling_defaults == {}
    given = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 5}
    edit_config(folder, name="generation_config.json", num_beams=4, min_p=7, **given)
    assert opened(folder).sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 5}
    assert "not applied: num_beams, min_p." in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"temperature": 0, "top_k": 20}),
        ({"generation_config": "vllm"}, {}),
        ({"override_generation_config": {"temperature": 2, "top_k": None}}, {"temperature": 2}),
        ({"override_generation_config": {"do_sample": True}}, {"temperature": 0.6, "top_k": 20}),
    ],
)
def test_flags_go_before_a_generation_config_that_does_not_sample(folder, settings, expected):
    edit_config(folder, name="generation_config.json", do_sample=False, temperature=0.6, top_k=20)
    assert opened(folder, **settings).sampling_defaults == expected


def test_a_generation_config_may_come_from_another_folder(folder, tmp_path):
    assert "or a folder that holds" in refusal(folder, generation_config=str(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}', encoding="utf-8-sig")
    assert opened(folder, generation_config=str(tmp_path)).sampling_defaults == {"top_p": 0.5}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"num_beams": 2}, "cannot set 'num_beams'"), ({"top_p": "1"}, "top_p from 0 to 1")],
)
def test_an_override_that_would_not_be_applied_is_refused(folder, overrides, cause):
    assert cause in refusal(folder, override_generation_config=overrides)


def test_max_new_tokens_ends_a_reply_that_sets_no_length(folder):
    edit_config(folder, name="generation_config.json", max_new_tokens=5)
    params = [SamplingParams(), SamplingParams(max_tokens=9), SamplingParams(min_tokens=7)]
    llm = LLM(str(folder), device="cpu", kernel_check="off", num_gpu_blocks_override=32)
    results = llm.generate([[3, 4]] * 3 + [[3] * 254], [*params, params[0]])
    assert [len(each.outputs[0].token_ids) for each in results] == [5, 9, 7, 2]


def test_tensors_that_a_model_computes_for_itself_are_skipped(original, folder):
    attention = "model.layers.0.self_attn"
    names = ["rotary_emb.cos_cached", "rotary_emb.sin_cached", "rotary_emb.inv_freq", "k_scale"]
    edit_weights(folder, add={f"{attention}.{name}": torch.ones(4) for name in names})
    cache_only = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    edit_config(folder, name="hf_quant_config.json", quantization=cache_only)
    assert_matches(reference_model(original), load(folder))


@pytest.mark.parametrize("family", ["llama", "cohere"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_rope_stretches_the_context_and_keeps_theta(tmp_path, family, key):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    plain = write_checkpoint(tmp_path / "plain", family, rope_parameters={"rope_theta": 70.0})
    edited = shutil.copytree(plain, tmp_path / "edited")
    edit_config(edited, rope_parameters=yarn | {"rope_theta": 70.0})
    checkpoint = opened(plain, hf_overrides={key: yarn})
    assert checkpoint.config.max_context == 1024
    assert checkpoint.fingerprint != opened(plain).fingerprint
    assert_matches(reference_model(edited), load(plain, hf_overrides={key: yarn}))


def test_an_override_reaches_into_the_config_of_a_part():
    raw = {"text_config": {"a": 1, "rope_parameters": {"rope_theta": 7}}, "id2label": {"0": "x"}}
    assert overridden(raw, {"text_config": {"rope_theta": 9}, "id2label": {"1": "y"}}) == {
        "text_config": {"a": 1, "rope_parameters": {"rope_theta": 9}, "rope_theta": 9},
        "id2label": {"1": "y"},
    }


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_keys_of_a_mixture_of_experts_mean_what_they_do_in_transformers(tmp_path, family):
    write_checkpoint(tmp_path, family, sliding_window=6, use_sliding_window=True)
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    edit_config(tmp_path, drop=["num_local_experts"], num_experts=5, layer_types=kinds)
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_yarn_stretches_the_context(folder):
    assert opened(folder).config.max_context == 256
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_config(folder, rope_scaling=yarn)
    assert opened(folder).config.max_context == 1024


def test_the_fingerprint_follows_the_content_and_not_the_place(original, folder):
    assert opened(folder).fingerprint == opened(original).fingerprint
    seen = {opened(folder).fingerprint, opened(folder, load_format="dummy").fingerprint}
    nudge_one_number(folder)
    seen.add(opened(folder).fingerprint)
    edit_config(folder, rope_parameters={"rope_theta": 7.0})
    assert len(seen | {opened(folder).fingerprint}) == 4


def test_a_large_file_is_hashed_again_only_if_it_changes(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "WORTH_REMEMBERING", 0)
    before, stat = opened(folder).fingerprint, (folder / "model.safetensors").stat()
    with monkeypatch.context() as patch:
        patch.delattr(fingerprint, "hash_file")
        assert opened(folder).fingerprint == before
    nudge_one_number(folder)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert opened(folder).fingerprint != before
