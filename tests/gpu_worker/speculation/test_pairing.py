"""A head that cannot draft for the model is refused at start, by name."""

import json
from contextlib import closing

import pytest
import torch

from gpu_worker.checkpoint.draft_heads import read_eagle3
from gpu_worker.checkpoint.families import FAMILIES
from gpu_worker.checkpoint.families.multimodal import text_side
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.draft_heads import eagle3_layers, write_eagle3, write_with_mtp
from tests.support.driving import Driver, load
from tests.support.published import eagle3, gemma

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speculators_model_type": "dflash"}, "is a dflash speculator"),
        ({"speculators_model_type": None}, "not in the speculators format"),
        ({"transformer_layer_config": eagle3_layers(hidden_size=64)}, "its hidden_size is 64"),
        ({"transformer_layer_config": eagle3_layers(vocab_size=99)}, "its vocab_size is 99"),
        ({"transformer_layer_config": eagle3_layers(model_type="phi3")}, "layers of type 'phi3'"),
        (
            {"transformer_layer_config": eagle3_layers(hidden_act="relu")},
            "The layers of .* cannot be built.* not 'relu'",
        ),
        ({"transformer_layer_config": [1]}, "is malformed"),
        (
            {"transformer_layer_config": eagle3_layers(hidden_size=64), "target_hidden_size": 96},
            "target_hidden_size other than its own",
        ),
        ({"draft_vocab_size": 132}, "draft_vocab_size above"),
        ({"draft_vocab_size": 99}, "d2t has shape"),
        ({LAYER_IDS: [0, 1, 4]}, r"reads layers \[0, 1, 4\]"),
        ({LAYER_IDS: [1, 1, 2]}, "must be distinct"),
        ({LAYER_IDS: [0, 1]}, "fc.weight has shape"),
        ({"norm_before_fc": True, "fc_norm": True}, "both norm_before_fc and fc_norm"),
        ({"fc_norm": True}, "lacks fc_norm.0.weight"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with FP8"),
    ],
)
def test_an_eagle3_config_that_does_not_fit_is_refused(tiny_folder, tmp_path, changes, message):
    edit_config(write_eagle3(tmp_path), **changes)
    with pytest.raises(StartupError, match=message):
        load(tiny_folder, spec_method="eagle3", spec_model=str(tmp_path))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"d2t": torch.full((100,), 32)}, "d2t must lead to distinct tokens"),
        ({"d2t": -torch.arange(100)}, "d2t must lead to distinct tokens"),
        ({"fc.bias": torch.zeros(96)}, "holds fc.bias"),
    ],
)
def test_eagle3_tensors_that_do_not_fit_are_refused(tiny_folder, tmp_path, tensors, message):
    edit_weights(write_eagle3(tmp_path), add=tensors)
    with pytest.raises(StartupError, match=message):
        load(tiny_folder, spec_model=str(tmp_path))


@pytest.mark.parametrize("method", ["auto", "mtp", "eagle3"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma4_assistant"}, "is a Gemma 4 assistant"),
        (eagle3_layers(draft_vocab_size=100), "not in the speculators format"),
        ({"speculators_model_type": "mtp"}, "is a mtp speculator"),
    ],
)
def test_other_published_heads_are_named_before_their_weights_are_sought(
    tiny_folder, tmp_path, method, config, message
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        load(tiny_folder, spec_method=method, spec_model=str(tmp_path))


def test_a_head_is_no_model(tmp_path):
    with pytest.raises(StartupError, match="serve that model, with --spec-model"):
        load(write_eagle3(tmp_path))


def test_a_family_with_no_multi_token_head_refuses_mtp(tiny_folder):
    with pytest.raises(StartupError, match=f"{tiny_folder} has no multi-token head"):
        load(tiny_folder, spec_method="mtp")


def test_a_model_saved_without_its_head_may_take_it_from_another_checkpoint(tmp_path):
    model = write_checkpoint(tmp_path / "tuned", "glm4_moe")
    with pytest.raises(StartupError, match=r"has no model\.layers\.3\.eh_proj\.weight"):
        load(model, spec_method="mtp")
    whole = write_with_mtp(tmp_path / "whole", "glm4_moe")
    assert drafts_of(model, spec_method="mtp", spec_model=str(whole)) == drafts_of(
        whole, spec_method="mtp"
    )


def drafts_of(model, **settings):
    with closing(load(model, **settings)) as runner:
        sampling = Sampling(max_tokens=20, temperature=3.0)
        [answer] = Driver(runner, drafts=[3]).generate([[1, 2, 3]], sampling)
    assert answer.accepted
    return answer.token_ids, answer.drafted, answer.accepted


def test_random_or_rounded_weights_draft_and_pass_the_start_up_check(tiny_folder, tmp_path):
    head = {"spec_model": str(write_eagle3(tmp_path)), "spec_quantization": "auto"}
    drafts_of(tiny_folder, load_format="dummy", **head)
    tokens, *_ = drafts_of(tiny_folder, kernel_check="strict", **head)
    assert tokens == drafts_of(tiny_folder, spec_model=str(tiny_folder))[0]


def test_the_heads_kv_is_in_the_models_blocks(tiny_folder, tiny_runner, tmp_path):
    def block_bytes(runner):
        return runner.model_forward.pool.blocks.shape[1]

    with closing(load(tiny_folder, spec_model=str(write_eagle3(tmp_path)))) as runner:
        keys_and_values, tokens, kv_heads, head_dim, size = 2, 4, 2, 16, 4
        added = keys_and_values * tokens * kv_heads * head_dim * size
        assert block_bytes(runner) == block_bytes(tiny_runner) + added


def test_a_published_config_fits_its_model():
    text = text_side(gemma.CONFIGS["google/gemma-4-31B-it"])
    name = "RedHatAI/gemma-4-31B-it-speculator.eagle3"
    head = read_eagle3(name, eagle3.CONFIGS[name], FAMILIES[text["model_type"]](text))
    assert (head.aux_layers, head.decoder.kv_heads) == ((2, 30, 57), 16)
    assert head.decoder.dtype == "bfloat16"
