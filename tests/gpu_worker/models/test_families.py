"""Octavo's own layers give transformers' logits."""

import subprocess
import sys

import pytest
import torch

from gpu_worker.distributed.group import Group
from octavo_core.errors import StartupError
from tests.support.checkpoints import (
    FAMILIES,
    edit_config,
    edit_text_config,
    edit_weights,
    reference_model,
    write_checkpoint,
)
from tests.support.logits import assert_matches, load, paged_logits, random_texts

TRAINED = {"original_max_position_embeddings": 64, "factor": 4.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"rope_type": "yarn", **TRAINED},
    "yarn, old spelling": {"type": "yarn", **TRAINED},
    "yarn, tuned": {"rope_type": "yarn", "beta_fast": 4.0, "truncate": False, **TRAINED},
    "yarn, mscale": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **TRAINED},
    "yarn, amplitude": {"rope_type": "yarn", "attention_factor": 1.3, **TRAINED},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "9 heads over 3": (
        "llama",
        {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "no window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "late windows": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "window switched off": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "listed windows": (
        "qwen3",
        SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "raw expert weights": ("qwen3_moe", {"norm_topk_prob": False}),
    "sparse steps": ("qwen3_moe", SLIDING | {"decoder_sparse_step": 2, "mlp_only_layers": []}),
}
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers_whole_and_in_stages(tmp_path, family):
    reference = reference_model(write_checkpoint(tmp_path, family))
    assert_matches(reference, load(tmp_path))
    stages = [load(tmp_path, Group(rank=rank, pp_size=2)) for rank in range(2)]
    shares = {"gemma4_text": [1, 5]} | {hybrid: [2, 2] for hybrid in HYBRIDS}
    assert [len(stage.cache_specs) for stage in stages] == shares.get(family, [2, 1])
    assert_matches(reference, *stages)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_left_out_of_a_config_take_transformers_defaults(tmp_path, family):
    usual = {"layer_types": None} if family in HYBRIDS else {}  # it decides which tensors exist
    write_checkpoint(tmp_path, family, tie_word_embeddings=False, **usual)
    optional = ["rope_parameters", "rms_norm_eps", "hidden_act", "layer_types", "sliding_window"]
    optional += ["tie_word_embeddings", "norm_topk_prob", "logits_scaling", "attention_multiplier"]
    if family == "gemma4_text":  # by default it would have no full layer whose KV to share
        optional.remove("layer_types")
    edit_text_config(tmp_path, drop=optional)
    if family == "qwen2_5_vl":  # the default sections suit only heads of 128
        edit_text_config(tmp_path, rope_parameters={"mrope_section": [2, 3, 3]})
    assert_matches(reference_model(tmp_path), load(tmp_path))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_transformers(tmp_path, variant):
    family, config = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **config)
    assert_matches(reference_model(tmp_path), load(tmp_path))


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling_is_read_from_both_config_layouts(tmp_path, rope):
    write_checkpoint(tmp_path)
    edit_config(tmp_path, rope_parameters=ROPES[rope] | {"rope_theta": 500.0})
    reference = reference_model(tmp_path)
    assert_matches(reference, load(tmp_path))
    edit_config(tmp_path, drop=["rope_parameters"], rope_scaling=ROPES[rope], rope_theta=500)
    assert_matches(reference, load(tmp_path))


def test_sharded_files_load(tmp_path):
    write_checkpoint(tmp_path, "mixtral", shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches(reference_model(tmp_path), load(tmp_path))


def test_a_stored_head_counts_even_when_the_config_calls_it_tied(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_matches(reference, load(tmp_path))


def test_a_tied_table_may_be_stored_as_the_head_alone(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path, "gemma2"))
    head = {"lm_head.weight": reference.lm_head.weight.detach().clone()}
    edit_weights(tmp_path, drop=["model.embed_tokens.weight"], add=head)
    assert_matches(reference, load(tmp_path))
    assert_matches(reference, *(load(tmp_path, Group(rank=rank, pp_size=2)) for rank in (0, 1)))
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(StartupError, match=r"lacks model\.embed_tokens"):
        load(tmp_path)


def test_stored_rope_frequencies_are_ignored(tmp_path):
    reference = reference_model(write_checkpoint(tmp_path))
    edit_weights(tmp_path, add={"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_matches(reference, load(tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_stay_near_float32(tmp_path, dtype):
    write_checkpoint(tmp_path, "qwen3")
    [exact] = paged_logits([load(tmp_path)], random_texts([20]))
    [rough] = paged_logits([load(tmp_path, dtype=dtype)], random_texts([20]))
    assert rough.dtype == torch.float32
    assert 0 < (rough - exact).norm() / exact.norm() < 10 * torch.finfo(dtype).eps


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "gpt2"])
def test_dummy_weights_need_only_a_config_and_never_change(tmp_path, family):
    write_checkpoint(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, drop=["layer_types"], num_hidden_layers=40)

    def logits():
        model = load(tmp_path, dtype=torch.float16, load_format="dummy")
        return paged_logits([model], random_texts([10]))[0]

    first = logits()
    assert first.isfinite().all()
    assert first.std() > 0.01
    assert torch.equal(first, logits())


def test_native_families_load_without_importing_transformers(tmp_path):
    write_checkpoint(tmp_path)
    script = (
        "import sys; from tests.support.logits import load; load(sys.argv[1]); "
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
