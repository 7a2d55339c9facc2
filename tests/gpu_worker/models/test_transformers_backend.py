"""Architectures with no native description run through transformers, or are refused by name."""

import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM, GPT2LMHeadModel, Starcoder2Model
from transformers.utils.logging import enable_progress_bar

from octavo_core.errors import StartupError
from tests.support.checkpoints import (
    SIZES,
    edit_config,
    edit_weights,
    reference_model,
    write_checkpoint,
)
from tests.support.logits import assert_matches, load, paged_logits, random_texts

# The texts run to 45 tokens, far past these windows.
MIXED = {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
# Our own Gemma has no exact GELU, so with it a Gemma goes to this backend.
GEMMA = MIXED | {"head_dim": 16, "hidden_activation": "gelu"}
SERVED = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "exaone4": MIXED,
    "starcoder2": {"sliding_window": 6},
    "cohere": {"logit_scale": 0.3},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 48},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("model_type", SERVED)
def test_matches_transformers_own_attention(tmp_path, caplog, model_type):
    write_checkpoint(tmp_path, model_type, **SERVED[model_type])
    with caplog.at_level(logging.INFO, "gpu_worker"):
        model = load(tmp_path)
    assert f"{model_type} has no native description" in caplog.text
    assert_matches(reference_model(tmp_path), model)


def test_a_config_that_quantises_only_the_kv_cache_is_served(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "gpt2"))
    said = {"quant_method": "compressed-tensors", "quantization_status": "frozen"}
    said |= {"config_groups": {}, "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    edit_config(tmp_path, quantization_config=said)
    assert_matches(reference, load(tmp_path))


def test_loading_draws_no_bar_into_a_log(tmp_path, capsys):
    write_checkpoint(tmp_path, "gpt2")
    enable_progress_bar()  # which writing a checkpoint has turned off
    capsys.readouterr()
    load(tmp_path)
    assert "\r" not in capsys.readouterr().err


def test_two_threads_that_load_at_once_leave_transformers_as_it_was(tmp_path, monkeypatch):
    """It builds a model with weight tying swapped out, and then puts back what it found."""
    reference = reference_model(write_checkpoint(tmp_path, "gpt2", tie_word_embeddings=True))
    build, first_began, second_began = GPT2LMHeadModel.__init__, Event(), Event()

    def build_so_that_the_second_ends_last(model, config):
        if first_began.is_set():
            second_began.set()
            first.exception()
        else:
            first_began.set()
            second_began.wait(0.5)
        build(model, config)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(GPT2LMHeadModel, "__init__", build_so_that_the_second_ends_last)
        first = thread.submit(load, tmp_path)
        assert first_began.wait(60)
        second = load(tmp_path)
    for model in first.result(), second, load(tmp_path):
        assert_matches(reference, model)


def test_the_text_half_of_a_multimodal_model_is_served(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=SIZES | GEMMA,
        vision_config=vision | {"num_attention_heads": 2, "image_size": 32},
        mm_tokens_per_image=4,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_a_multimodal_model_with_no_text_class_is_served(tmp_path):
    write_checkpoint(tmp_path, "smolvlm", model_type="llama", hidden_act="gelu")
    assert_matches(reference_model(tmp_path), load(tmp_path))


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("gemma2", GEMMA, "has hidden_activation gelu_pytorch_tanh, not 'gelu'"),
        ("phi3", {"hidden_act": "relu"}, "has hidden_act silu, not 'relu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "no dynamic rope"),
        ("gemma2", {"rope_parameters": {"rope_type": "proportional"}}, "no proportional rope"),
    ],
)
def test_a_native_family_with_a_setting_that_our_layers_lack_is_served(
    tmp_path, caplog, family, setting, reason
):
    write_checkpoint(tmp_path, family, **setting)
    with caplog.at_level(logging.INFO, "gpu_worker"):
        assert_matches(reference_model(tmp_path), load(tmp_path))
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("weight", torch.zeros(96, 77).to(torch.float8_e4m3fn), "stored as F8_E4M3"),
        ("weight_scale", torch.ones(()), "weight_scale, which has no place"),
        ("bias", torch.ones(96), "bias, which has no place"),
    ],
)
def test_a_tensor_that_transformers_would_misread_or_drop_is_refused(tmp_path, name, tensor, cause):
    write_checkpoint(tmp_path, "olmo2")
    edit_weights(tmp_path, add={f"model.layers.1.mlp.down_proj.{name}": tensor})
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


def test_tensors_of_another_head_or_a_cache_are_skipped(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "olmo2"))
    names = ["v_head.summary.weight", "model.layers.0.self_attn.qkv_proj.k_scale"]
    edit_weights(tmp_path, add={name: torch.ones(3) for name in names})
    assert_matches(reference, load(tmp_path))


def test_a_window_that_the_models_code_does_not_apply_is_not_applied(tmp_path):
    """The window is far longer than the trial's text."""
    write_checkpoint(tmp_path, "cohere")
    edit_config(tmp_path, sliding_window=30)
    assert_matches(reference_model(tmp_path), load(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "not a decoder-only"),
        ("vit", "not a decoder-only"),
        ("mamba", "layers of type|attention be replaced"),
        ("kimi_linear", "linear_attention"),
        ("llama4_text", "chunked_attention"),
        ("bloom", "does not let attention be replaced"),
        ("never_heard_of_it", "does not know it"),
    ],
)
def test_refused_from_the_config_alone(tmp_path, model_type, reason):
    edit_config(tmp_path, model_type=model_type)
    with pytest.raises(StartupError, match=f"'{model_type}' is not supported: .*({reason})"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("granite_swa", {}, "sinks"),
        ("gemma", {"use_bidirectional_attention": True, "head_dim": 16}, "later tokens"),
        (
            "deepseek_v2",
            {"first_k_dense_replace": 3, "num_key_value_heads": 6, "q_lora_rank": 16},
            "keys and values of different sizes",
        ),
    ],
)
def test_unusual_attention_is_refused(tmp_path, model_type, config, reason):
    write_checkpoint(tmp_path, model_type, **config)
    with pytest.raises(StartupError, match=f"'{model_type}' is not supported: .*{reason}"):
        load(tmp_path)


def test_a_model_that_mixes_tokens_outside_attention_fails_its_trial(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "starcoder2")
    plain = Starcoder2Model.forward

    def with_token_shift(self, *args, **kwargs):
        output = plain(self, *args, **kwargs)
        output.last_hidden_state += 0.1 * torch.roll(output.last_hidden_state, 1, dims=1)
        return output

    load(tmp_path)
    monkeypatch.setattr(Starcoder2Model, "forward", with_token_shift)
    with pytest.raises(StartupError, match="paged attention changes its logits"):
        load(tmp_path)


def test_a_missing_parameter_is_an_error_and_not_random_numbers(tmp_path):
    write_checkpoint(tmp_path, "gpt2")
    edit_weights(tmp_path, drop=["transformer.h.1.mlp.c_fc.weight"])
    with pytest.raises(StartupError, match=r"lacks transformer\.h\.1\.mlp\.c_fc\.weight"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["custom", "gpt2"])
def test_a_checkpoints_own_code_is_never_run(tmp_path, model_type):
    write_checkpoint(tmp_path, "gpt2")
    witness = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(witness)!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path, model_type=model_type, auto_map=auto_map)
    if model_type == "custom":
        with pytest.raises(StartupError, match="own code is never run"):
            load(tmp_path)
    else:
        load(tmp_path)
    assert not witness.exists()


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_kernels_that_a_config_names_are_not_fetched(tmp_path, load_format):
    write_checkpoint(tmp_path, "olmoe", **SERVED["olmoe"])
    plain = paged_logits([load(tmp_path, load_format=load_format)], texts := random_texts([9]))
    edit_config(tmp_path, attn_implementation="acme/attention", experts_implementation="sonicmoe")
    model = load(tmp_path, load_format=load_format)  # offline, so a fetch would fail it
    torch.testing.assert_close(paged_logits([model], texts), plain, rtol=0, atol=0)
