"""Phi, Mistral 3 and Qwen's vision models at their real sizes, on a device that holds no data."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModel

from gpu_worker.layers.rope import rope_table
from gpu_worker.models.decoder import Decoder
from tests.support.fake_weights import FakeWeights
from tests.support.opening import config_of
from tests.support.published import mistral3, phi, qwen_vl

CONFIGS = phi.CONFIGS | mistral3.CONFIGS | qwen_vl.CONFIGS


def assert_reads_all(config, shapes):
    weights = FakeWeights(shapes)
    Decoder(weights.builder(config))
    assert weights.shapes == weights.stored


@pytest.mark.parametrize("name", qwen_vl.TENSORS)
def test_the_published_tensors_are_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch, "equal", lambda *_: False)  # as the head and the embedding are not
    assert_reads_all(config_of(tmp_path, CONFIGS[name]), qwen_vl.TENSORS[name])


@pytest.mark.parametrize("context", [4096, 100_000])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_means_what_it_does_in_transformers(tmp_path, name, context):
    raw = deepcopy(CONFIGS[name])
    raw.get("text_config", raw)["num_hidden_layers"] = 1
    config = config_of(tmp_path, raw, max_model_len=context)
    described = AutoConfig.for_model(**raw).get_text_config()
    with torch.device("meta"):
        theirs = AutoModel.from_config(described)
    shapes = {f"model.{key}": tensor.shape for key, tensor in theirs.state_dict().items()}
    if not config.tied_embeddings:
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    assert_reads_all(config, shapes)
    assert (config.dtype, config.norm_eps) == ("bfloat16", described.rms_norm_eps)
    assert context <= config.max_context <= described.max_position_embeddings
    assert (config.mixers[0].window or context) >= context

    positions = torch.tensor([[1, 200, context - 1]])  # the last decides LongRoPE's set
    if "VL" in name:
        positions = positions.expand(3, 1, 3)
    cos, sin = type(theirs.rotary_emb)(described)(torch.ones(1), positions)
    half = config.mixers[0].rope.dim // 2
    expected = torch.cat([each.reshape(-1, 3, 2 * half)[0, :2, :half] for each in (cos, sin)], 1)
    table = rope_table(config.mixers[0].rope, 201)
    torch.testing.assert_close(table[[1, 200]], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sections", [[16, 24], [16, 24, 25], [-8, 48, 24], ["16", 24, 24], 64])
def test_sections_that_do_not_divide_ropes_frequencies_leave_text(tmp_path, sections):
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": sections}}
    config = config_of(tmp_path, qwen_vl.CONFIGS["Qwen/Qwen2.5-VL-3B-Instruct"] | rope)
    assert "mrope_section" in config.no_images and not config.mrope
