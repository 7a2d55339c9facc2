"""Checkpoints as they were published, where that is not how transformers saves them today."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from octavo_core.errors import StartupError
from tests.support import driving
from tests.support.checkpoints import (
    FAMILIES,
    LONGROPE,
    edit_config,
    edit_weights,
    reference_model,
    write_checkpoint,
)
from tests.support.logits import assert_matches, load, paged_logits, random_texts
from tests.support.opening import opened


def rename(folder, new_name):
    tensors = load_file(folder / "model.safetensors")
    edit_weights(folder, drop=tensors, add={new_name(k): v.clone() for k, v in tensors.items()})


@pytest.mark.parametrize(
    ("body", "head"),
    [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")],
)
def test_a_text_side_is_found_under_either_nesting(tmp_path, body, head):
    write_checkpoint(tmp_path, "mistral3", model_type="mistral", rope_parameters=None)
    reference = reference_model(tmp_path)
    edit_weights(tmp_path, add={"language_model.lm_head.weight": torch.randn(131, 96)})
    reference.lm_head.weight = torch.nn.Parameter(
        load_file(tmp_path / "model.safetensors")["language_model.lm_head.weight"].clone()
    )
    rename(
        tmp_path,
        lambda k: k.replace("language_model.model.", body).replace("language_model.lm_head.", head),
    )
    assert f"{body}norm.weight" in load_file(tmp_path / "model.safetensors")
    model = load(tmp_path)
    assert model.capturable
    assert_matches(reference, model)


@pytest.mark.parametrize("family", ["qwen2", "gemma4_text"])
def test_a_tied_model_may_be_saved_as_its_body_alone(tmp_path, family):
    write_checkpoint(tmp_path, family)
    rename(tmp_path, lambda name: name.removeprefix("model."))
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_gemma_3s_rope_scaling_may_go_by_layer_type(tmp_path):
    write_checkpoint(tmp_path, "gemma3_text", **FAMILIES["gemma3"])
    ropes = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    edit_config(tmp_path, drop=["rope_parameters"], rope_scaling=ropes)
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_a_tensor_under_two_nestings_is_refused(tmp_path):
    write_checkpoint(tmp_path)
    edit_weights(tmp_path, add={"model.language_model.norm.weight": torch.ones(96)})
    with pytest.raises(StartupError, match=r"one tensor as .*model\.norm\.weight"):
        load(tmp_path)


def test_qwen2_5_vl_with_its_two_configs_in_one(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "qwen2_5_vl"))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    flat = text | {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"]}
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_config(tmp_path, drop=["text_config"], **flat, rope_scaling=scaling)
    assert_matches(reference, load(tmp_path))


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_longrope_keeps_to_the_set_of_frequencies_that_the_context_calls_for(tmp_path, name):
    reference = reference_model(
        write_checkpoint(tmp_path, "phi3", original_max_position_embeddings=32)
    )
    sets = {key: LONGROPE[key] for key in ("short_factor", "long_factor")}
    old = {"rope_scaling": {"type": name} | sets, "partial_rotary_factor": 0.75}
    edit_config(tmp_path, drop=["rope_parameters"], **old)
    for asked, length in ((None, 32), (32, 32), (33, 33), (256, 60)):
        [text] = random_texts([length])
        [logits] = paged_logits([load(tmp_path, max_model_len=asked)], [text])
        with torch.inference_mode():
            expected = reference(torch.tensor([text]), use_cache=False).logits[0]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
    short, long = (opened(tmp_path, max_model_len=asked) for asked in (None, 33))
    assert (short.config.max_context, long.config.max_context) == (32, 256)
    assert short.fingerprint != long.fingerprint


def test_the_log_says_that_longrope_has_a_longer_context(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        driving.load(write_checkpoint(tmp_path, "phi3")).close()
        assert "128 tokens: the model's short one; --max-model-len may ask for 256" in caplog.text
        driving.load(tmp_path, max_model_len=256).close()
        assert "256 tokens: all that the model was made for" in caplog.text
