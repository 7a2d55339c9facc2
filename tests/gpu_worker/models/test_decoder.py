from dataclasses import dataclass, replace

import pytest
import torch

from gpu_worker.checkpoint.config import MixerConfig
from gpu_worker.distributed.group import Group
from gpu_worker.kv_cache.spec import KVCacheSpec
from gpu_worker.layers.mixer import MIXERS
from gpu_worker.models.loader import load_model
from tests.support.backends import fastest_ops
from tests.support.checkpoints import edit_weights, reference_model, write_checkpoint
from tests.support.logits import CPU, assert_matches, load
from tests.support.opening import opened
from tests.support.paged import make_batch, make_cache


@dataclass(frozen=True, kw_only=True)
class FakeMixerConfig(MixerConfig):
    module: str = "gain"


class FakeMixer:
    """Mixes nothing: it multiplies each token by a stored vector."""

    def __init__(self, build, name, config):
        self.gain = build.norm(name)
        self.cache_spec = KVCacheSpec(1, 2, torch.float32)

    def __call__(self, x, cache, batch):
        return x.tensor() * self.gain


def test_a_layer_takes_the_mixer_that_its_config_names(tmp_path, monkeypatch):
    reference, gain = reference_model(write_checkpoint(tmp_path)), torch.randn(96)
    reference.model.layers[1].self_attn.forward = lambda hidden_states, **_: (
        hidden_states * gain,
        None,
    )
    attention = [f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkvo"]
    edit_weights(tmp_path, drop=attention, add={"model.layers.1.gain.weight": gain})
    checkpoint = opened(tmp_path)
    first, _, last = checkpoint.config.mixers
    config = replace(checkpoint.config, mixers=(first, FakeMixerConfig(), last))
    monkeypatch.setitem(MIXERS, FakeMixerConfig, FakeMixer)
    checkpoint = replace(checkpoint, config=config)
    assert_matches(reference, load_model(checkpoint, fastest_ops(CPU), CPU, torch.float32, Group()))


@pytest.mark.parametrize("family", ["granite", "olmo2"], ids=["native", "transformers"])
@torch.inference_mode()
def test_a_pass_may_start_from_embeddings_and_show_inner_layers(tmp_path, family):
    model, reference = load(write_checkpoint(tmp_path, family)), reference_model(tmp_path)
    embeddings = torch.randn(9, 96)
    expected = reference.model(inputs_embeds=embeddings[None], output_hidden_states=True)
    caches = [
        make_cache(fastest_ops(CPU), 2, 16, spec.kv_heads, spec.head_dim, spec.dtype)
        for spec in model.cache_specs
    ]
    start = expected.hidden_states[0][0].clone()  # Granite's are scaled by now
    output = model.forward(make_batch(prefills=[(9, 9)]), caches, start, aux_layers=(0, 2))
    wanted = [expected.last_hidden_state, expected.hidden_states[0], expected.hidden_states[2]]
    actual = torch.stack([output.hidden, *output.aux])
    torch.testing.assert_close(actual, torch.cat(wanted), atol=2e-4, rtol=1e-4)
