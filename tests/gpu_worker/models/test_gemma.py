"""What Gemma has beyond the journeys that every family takes."""

import logging
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpu_worker.checkpoint.transformers_config import parse
from gpu_worker.distributed.sharding import check_layout, stage_layers
from gpu_worker.kv_cache.spec import SharedCacheSpec
from gpu_worker.layers.rope import rope_table
from gpu_worker.models.decoder import Decoder
from gpu_worker.platform.device import choose_dtype
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import (
    FAMILIES,
    edit_config,
    edit_text_config,
    edit_weights,
    greedy,
    reference_model,
    write_checkpoint,
)
from tests.support.driving import Driver, random_prompts
from tests.support.driving import load as load_runner
from tests.support.fake_weights import FakeWeights
from tests.support.journeys import JOURNEYS
from tests.support.logits import assert_matches, load, paged_logits, random_texts
from tests.support.opening import config_of, opened
from tests.support.published.gemma import CONFIGS, TENSORS
from tests.support.replicas import start

# Both kinds of layer read another's KV, and the full ones have no v_proj.
UNIFIED = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 7,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "attention_bias": True,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_asks_for_the_tensors_that_were_published(tmp_path, name):
    config, weights = config_of(tmp_path, CONFIGS[name]), FakeWeights()
    Decoder(weights.builder(config))
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(parse(CONFIGS[name]).get_text_config())
    stored = {key: tuple(each.shape) for key, each in reference.state_dict().items()}
    assert weights.shapes == {key: stored[key] for key in stored.keys() - {"lm_head.weight"}}
    for tensor, shape in TENSORS.get(name, {}).items():
        assert weights.shapes[f"model.{tensor}"] == shape


def test_the_unified_model_matches_transformers(tmp_path):
    write_checkpoint(tmp_path, "gemma4_unified_text", **UNIFIED)
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_gemma_3s_two_ropes_are_read_from_the_published_keys(tmp_path):
    write_checkpoint(tmp_path, "gemma3")
    edit_text_config(
        tmp_path,
        drop=["rope_parameters", "layer_types"],
        rope_theta=3000,
        rope_local_base_freq=50,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window_pattern=3,
    )
    assert_matches(reference_model(tmp_path), load(tmp_path))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text"])
def test_gemma_4s_head_shapes_are_read_from_the_published_keys(tmp_path, family):
    reference = reference_model(write_checkpoint(tmp_path, family))
    # Without attention_k_eq_v, as in gemma4_text, the count of KV heads is not read.
    published = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    edit_text_config(tmp_path, drop=["per_layer_config"], **published)
    assert_matches(reference, load(tmp_path))


def test_ropes_table_leaves_out_the_pairs_that_do_not_turn(tmp_path):
    ropes = {each.rope for each in config_of(tmp_path, CONFIGS["google/gemma-4-31B-it"]).mixers}
    assert {rope.dim: rope_table(rope, 1).shape[1] for rope in ropes} == {256: 256, 512: 128}


def test_layers_that_share_kv_keep_none_and_ignore_their_stored_projections(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "gemma4_text"))
    spare = {"k_proj": torch.ones(32, 96), "v_proj": torch.ones(32, 96), "k_norm": torch.ones(16)}
    edit_weights(tmp_path, add={f"model.layers.4.self_attn.{k}.weight": spare[k] for k in spare})
    model = load(tmp_path)
    assert model.cache_specs[3:] == [SharedCacheSpec(source) for source in (2, 2, 1)]
    assert_matches(reference, model)


def test_no_stage_boundary_parts_a_layer_from_the_kv_that_it_reads(tmp_path):
    config = config_of(tmp_path, CONFIGS["google/gemma-4-E2B-it"])
    stages = [stage_layers(config, 3, stage) for stage in range(3)]
    assert stages == [range(7), range(7, 13), range(13, 35)]
    with pytest.raises(StartupError, match=r"last 22 layers share their KV.* 1 to 14, not 15"):
        check_layout(config, tp_size=1, pp_size=15, expert_parallel=False)


@pytest.mark.slow
def test_a_middle_stage_finds_its_per_layer_embeddings(tmp_path):
    kinds = ["sliding_attention"] * 3 + ["full_attention", "sliding_attention", "full_attention"]
    write_checkpoint(tmp_path, "gemma4_text", layer_types=kinds, num_kv_shared_layers=2)
    reference = reference_model(tmp_path)
    settings = {"spec_method": "ngram", "spec_tokens": 3, "num_gpu_blocks_override": 2048}
    with closing(start(tmp_path, stages=3, **settings)) as replica:
        for journey in JOURNEYS:
            journey(replica, reference)


@pytest.mark.slow
def test_a_model_that_shares_kv_drafts_for_one_that_does_not(tmp_path):
    target = write_checkpoint(tmp_path / "target", "gemma4")
    draft = write_checkpoint(tmp_path / "draft", "gemma4_text")
    reference, prompts = reference_model(target), random_prompts([3, 30])
    with closing(load_runner(target, spec_model=str(draft))) as runner:
        answers = Driver(runner, drafts=[3]).generate(prompts, Sampling(max_tokens=16))
    assert all(answer.drafted for answer in answers)
    assert [each.token_ids for each in answers] == [greedy(reference, p, 16) for p in prompts]


def test_the_per_layer_table_stays_in_its_stored_type(tmp_path):
    reference_model(write_checkpoint(tmp_path, "gemma4_text")).bfloat16().save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.per_layer.table.table.table.dtype == torch.bfloat16
    assert_matches(reference_model(tmp_path), model)


def test_bfloat16_rounds_the_embeddings_scale_and_not_one_plus_a_weight(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "gemma2"))
    # In bfloat16, 1 + this is 1.
    edit_weights(tmp_path, add={"model.norm.weight": torch.full((96,), 2.0**-9)})
    model, ids = load(tmp_path, dtype=torch.bfloat16), torch.arange(131)
    assert torch.equal(model.embed(ids), reference.bfloat16().model.embed_tokens(ids))
    assert (model.norm.double() == 1 + 2**-9).all()


def test_float16_is_never_chosen_and_is_warned_of(tmp_path, caplog):
    write_checkpoint(tmp_path, "gemma2")
    edit_config(tmp_path, dtype="float16")
    config = opened(tmp_path).config
    assert choose_dtype(WorkerSettings(), torch.device("cuda"), config.auto_dtype) == torch.bfloat16
    with caplog.at_level(logging.WARNING, "gpu_worker"):
        load(tmp_path, dtype=torch.float16)
    assert "can overflow float16" in caplog.text


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text"])
def test_dummy_weights_give_finite_logits(tmp_path, family):
    write_checkpoint(tmp_path, family)
    [logits] = paged_logits([load(tmp_path, load_format="dummy")], random_texts([10]))
    assert logits.isfinite().all()
    assert logits.std() > 0.01


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"num_kv_shared_layers": 5}, "no earlier one of its kind"),
        ({"num_kv_shared_layers": 60}, "no earlier one of its kind"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "later tokens"),
        ({"enable_moe_block": True}, "num_experts"),
        ({"global_head_dim": 31}, "even head_dim"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_theta"),
        ({"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ({"per_layer_config": [1]}, "malformed"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, setting, cause):
    config = {"model_type": "gemma4_text", **FAMILIES["gemma4_text"], "vocab_size": 131}
    with pytest.raises(StartupError, match=cause):
        config_of(tmp_path, config | setting)
