"""Published mixtures of experts at their real sizes, on a device that holds no data."""

import json
import math
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import edit_config
from tests.support.fake_weights import last_layers_shapes
from tests.support.opening import config_of, opened
from tests.support.published import glm4_moe, gpt_oss, hy_v3, minimax_m2

GPT_OSS = gpt_oss.CONFIGS["openai/gpt-oss-20b"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (gpt_oss, "openai/gpt-oss-20b"),
        (glm4_moe, "zai-org/GLM-4.7"),
        (minimax_m2, "MiniMaxAI/MiniMax-M2.7"),
        (hy_v3, "tencent/Hy3"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_layer_reads_the_published_tensors(tmp_path, family, name):
    config = config_of(tmp_path, family.CONFIGS[name])
    assert sorted(last_layers_shapes(config)) == sorted(family.LAYER)


CONFIGS = gpt_oss.CONFIGS | glm4_moe.CONFIGS | minimax_m2.CONFIGS | hy_v3.CONFIGS


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_means_what_it_does_in_transformers(tmp_path, name):
    raw = deepcopy(CONFIGS[name]) | {"num_hidden_layers": 4}
    if "layer_types" in raw:
        del raw["layer_types"][4:]
    config = config_of(tmp_path, raw)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw)).model
    numbers = sum(map(math.prod, last_layers_shapes(config).values()))
    assert numbers == sum(each.numel() for each in theirs.layers[-1].state_dict().values())
    assert config.experts.layers == {
        index for index, layer in enumerate(theirs.layers) if hasattr(layer.mlp, "experts")
    }
    assert config.mixers[0].rope.dim == 2 * len(theirs.rotary_emb.inv_freq)
    assert config.max_context == theirs.config.max_position_embeddings


def test_gpt_oss_adds_up_to_the_size_in_its_index(tmp_path):
    """MXFP4 keeps 32 weights in 17 bytes."""
    config = config_of(tmp_path, GPT_OSS)
    sizes = [(math.prod(shape), len(shape)) for shape in last_layers_shapes(config).values()]
    layer = sum(size * 17 // 32 if dimensions == 3 else size * 2 for size, dimensions in sizes)
    rest = 2 * (2 * config.vocab_size + 1) * config.hidden_size
    assert config.layers * layer + rest == gpt_oss.TOTAL_SIZE


def test_gpt_oss_stops_after_a_call_as_well_as_after_an_answer(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(gpt_oss.GENERATION))
    edit_config(tmp_path, **GPT_OSS)
    assert opened(tmp_path, load_format="dummy").eos_ids == (199999, 200002, 200012)


def test_gpt_oss_saved_in_float16_runs_in_bfloat16(tmp_path):
    assert config_of(tmp_path, GPT_OSS | {"dtype": "float16"}).auto_dtype == "bfloat16"
