"""What is particular to Qwen3.5 and Qwen3-Next. `test_journeys.py` runs them like the rest."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_worker.checkpoint.config import AttentionConfig
from gpu_worker.distributed.sharding import check_layout
from gpu_worker.layers.decoder_layer import DecoderLayer
from octavo_core.errors import StartupError
from tests.support.checkpoints import (
    FAMILIES,
    edit_config,
    edit_weights,
    reference_model,
    write_checkpoint,
)
from tests.support.fake_weights import FakeWeights
from tests.support.logits import assert_matches, load
from tests.support.opening import config_of
from tests.support.published.qwen_hybrid import CONFIGS, TENSORS

NEXT = CONFIGS["Qwen/Qwen3-Next-80B-A3B-Instruct"]
BARE = {kind: {"model_type": kind} for kind in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")}


def assert_reads_exactly(config, index, shapes):
    weights = FakeWeights({f"layer.{name}": shape for name, shape in shapes.items()})
    DecoderLayer(weights.builder(config), "layer", config.layer(index))
    assert weights.shapes == weights.stored


@pytest.mark.parametrize("name", TENSORS)
def test_each_kind_of_layer_reads_the_tensors_that_were_published(tmp_path, name):
    config = config_of(tmp_path, CONFIGS[name])
    for index, other in ((2, "self_attn"), (3, "linear_attn")):
        own = {key: shape for key, shape in TENSORS[name].items() if not key.startswith(other)}
        assert_reads_exactly(config, index, own)


@pytest.mark.parametrize("name", CONFIGS | BARE)
def test_a_config_means_what_it_does_in_transformers(tmp_path, name):
    raw = (CONFIGS | BARE)[name]
    config, text = config_of(tmp_path, raw), AutoConfig.for_model(**deepcopy(raw)).get_text_config()
    attending = [isinstance(mixer, AttentionConfig) for mixer in config.mixers]
    assert attending == [kind == "full_attention" for kind in text.layer_types]
    assert config.max_context == text.max_position_embeddings
    assert (config.vocab_size, config.tied_embeddings) == (
        text.vocab_size,
        text.tie_word_embeddings,
    )
    if config.experts:
        assert config.experts.top_k == text.num_experts_per_tok and config.experts.renormalize
    text.num_hidden_layers = 4
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(text).model
    rope = config.mixers[3].rope
    assert rope.dim == 2 * len(theirs.rotary_emb.inv_freq)
    assert rope.theta == text.rope_parameters["rope_theta"]
    for index in (2, 3):
        stored = theirs.layers[index].state_dict()
        assert_reads_exactly(config, index, {key: tuple(x.shape) for key, x in stored.items()})


def test_the_text_side_alone_with_biases_and_the_published_keys(tmp_path):
    settings = FAMILIES["qwen3_5"] | {"attention_bias": True, "layer_types": None}
    write_checkpoint(tmp_path, "qwen3_5_text", **settings, full_attention_interval=2)
    older = {"full_attention_interval": 2, "rope_theta": 500, "partial_rotary_factor": 0.5}
    edit_config(tmp_path, drop=["layer_types", "rope_parameters"], **older)
    edit_weights(tmp_path, add={"mtp.norm.weight": torch.ones(96)})
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_qwen3_next_with_several_key_heads_in_its_fused_projections(tmp_path):
    write_checkpoint(tmp_path, "qwen3_next", linear_num_key_heads=3)
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_the_decay_rates_keep_their_float32_in_a_bfloat16_model(tmp_path):
    write_checkpoint(tmp_path, "qwen3_next")
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.linear_attn.A_log"]
    assert torch.equal(load(tmp_path, dtype=torch.bfloat16).layers[0].mixer.net.rates, stored.exp())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 24}, "24 linear_num_value_heads cannot share 16"),
        ({"linear_key_head_dim": 257}, "linear_key_head_dim can be at most 256"),
        ({"linear_conv_kernel_dim": 0}, "positive whole linear_conv_kernel_dim"),
        ({"layer_types": ["linear_attention"]}, "for each of 48 layers"),
        ({"layer_types": ["sliding_attention"] * 48}, "full_attention or linear_attention"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type swish, not 'sigmoid'"),
        ({"attn_output_gate": False}, "attn_output_gate True, not False"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        config_of(tmp_path, NEXT | changes)


def test_ranks_cannot_outnumber_the_value_heads(tmp_path):
    config = config_of(tmp_path, NEXT | {"linear_num_key_heads": 1, "linear_num_value_heads": 3})
    with pytest.raises(StartupError, match=r"3 value heads in a delta net, .* 1 to 3, not 4"):
        check_layout(config, 4, 1, False)
