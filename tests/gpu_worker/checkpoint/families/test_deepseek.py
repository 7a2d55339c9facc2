"""The families with latent attention: their published forms, and configs that cannot work."""

import hashlib
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_worker.layers.rope import rope_table
from octavo_core.errors import StartupError
from tests.support.checkpoints import edit_config, edit_weights, reference_model, write_checkpoint
from tests.support.fake_weights import last_layers_shapes
from tests.support.logits import assert_matches, load
from tests.support.opening import config_of
from tests.support.published.deepseek import (
    CONFIGS,
    GLM_FLASH,
    GLM_FLASH_LAYER,
    K2,
    K2_NAMES_SHA256,
    V3,
)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_means_what_it_does_in_transformers(tmp_path, name):
    config = config_of(tmp_path, CONFIGS[name])
    text = deepcopy(CONFIGS[name].get("text_config", CONFIGS[name]))
    kind = text["model_type"].replace("kimi_k2", "deepseek_v3")
    text |= {"model_type": kind, "num_hidden_layers": 4, "auto_map": {}}
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text)).model
    attention, mixer = theirs.layers[-1].self_attn, config.mixers[-1]
    ours = {key: shape for key, shape in last_layers_shapes(config).items() if "self_attn" in key}
    assert ours == {f"self_attn.{key}": each.shape for key, each in attention.state_dict().items()}
    assert mixer.scale == pytest.approx(attention.scaling)
    assert config.max_context == theirs.config.max_position_embeddings
    assert [index in config.experts.layers for index in range(4)] == [
        hasattr(layer.mlp, "experts") for layer in theirs.layers
    ]
    cos, sin = type(theirs.rotary_emb)(theirs.config)(torch.zeros(1), torch.arange(500)[None])
    expected = torch.cat((cos[0, :, :32], sin[0, :, :32]), dim=1)
    torch.testing.assert_close(rope_table(mixer.rope, 500), expected, rtol=0, atol=1e-4)


def test_kimi_k2s_layers_read_the_names_in_its_index(tmp_path):
    """The index also has a scale for each FP8 matrix, and rope's frequencies."""
    dense, sparse = (
        last_layers_shapes(config_of(tmp_path, K2 | {"num_hidden_layers": count}))
        for count in (1, 2)
    )
    names = ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
    for index, read in enumerate([dense, *[sparse] * 60]):
        scales = (f"{name}_scale_inv" for name in read if "_proj" in name)
        stored = (*read, *scales, "self_attn.rotary_emb.inv_freq")
        names += [f"model.layers.{index}.{name}" for name in stored]
    listing = "".join(f"{name}\n" for name in sorted(names))
    assert hashlib.sha256(listing.encode()).hexdigest() == K2_NAMES_SHA256


def test_glm_flashs_layers_read_the_published_tensors(tmp_path):
    assert last_layers_shapes(config_of(tmp_path, GLM_FLASH)) == GLM_FLASH_LAYER


def test_kimi_k2_loads_as_published_without_its_code(tmp_path):
    reference = reference_model(folder := write_checkpoint(tmp_path, "deepseek_v3"))
    (folder / "modeling_deepseek.py").write_text("raise SystemExit('its code was run')")
    edit_config(folder, model_type="kimi_k2", auto_map=K2["auto_map"])
    edit_weights(folder, add={"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(7)})
    assert_matches(reference, load(folder))


def test_only_the_declared_multi_token_layer_is_passed_over(tmp_path):
    reference = reference_model(folder := write_checkpoint(tmp_path, "deepseek_v3"))
    edit_weights(folder, add={"model.layers.3.eh_proj.weight": torch.ones(96, 192)})
    edit_config(folder, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    assert_matches(reference, load(folder))
    edit_config(folder, num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match=r"holds model\.layers\.3\.eh_proj"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qk_rope_head_dim": 63}, "even qk_rope_head_dim"),
        ({"kv_lora_rank": None}, "positive whole kv_lora_rank"),
        ({"q_lora_rank": 0}, "positive whole q_lora_rank"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "each of 61 layers"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        config_of(tmp_path, V3 | changes)
