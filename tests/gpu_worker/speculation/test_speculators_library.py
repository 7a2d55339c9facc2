"""EAGLE-3 heads that the `speculators` library wrote give the logits that it computes."""

import importlib
import subprocess
import sys
from contextlib import closing
from unittest.mock import MagicMock, patch

import pytest
import torch
from transformers import AutoConfig

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import randomize, reference_model, write_checkpoint
from tests.support.draft_heads import (
    VOCAB,
    assert_drafts_match,
    draft_vocabulary,
    eagle3_layers,
    residual_streams,
    spread,
    watch_drafts,
)
from tests.support.driving import Driver, load, random_prompts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the library's

PACKAGES = ("speculators==0.9.0", "loguru==0.7.3")
LAYERS = 7  # of the model: enough for the layers that a head reads by default
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention"], "use_sliding_window": True}
HEADS = {
    "as most are published": ({}, {"norm_before_residual": True}),
    "qwen3 layers": ({"model_type": "qwen3"}, {"norm_before_fc": True}),
    "a norm for each layer read": (
        {"attention_bias": True},
        {"fc_norm": True, "norm_output": True},
    ),
    "two layers": ({"num_hidden_layers": 2}, {"draft_vocab_size": VOCAB}),
    "the last layer's output": ({}, {"eagle_aux_hidden_state_layer_ids": [0, LAYERS]}),
    "a window": ({"model_type": "qwen3", **WINDOW}, {}),
}


@pytest.fixture(scope="module")
def speculators(tmp_path_factory):
    """In a folder of its own, since it pins an older transformers.

    Its reader of training data, which needs many more packages, is replaced by a fake.
    """
    folder = str(tmp_path_factory.mktemp("speculators"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, *PACKAGES], check=True)
    sys.modules["speculators.train.data"] = MagicMock()
    with patch.object(sys, "path", [*sys.path, folder]):
        yield importlib.import_module("speculators")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=LAYERS)


def write_head(speculators, folder, model, layers, options):
    layer_config = AutoConfig.for_model(**eagle3_layers(**layers), attn_implementation="eager")
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer_config,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[speculators.proposals.GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_pretrained(str(model)),
        ),
        **{"draft_vocab_size": 100} | options,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        randomize(head := speculators.Eagle3DraftModel(config).eval())
    ids = draft_vocabulary(config.draft_vocab_size)
    head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(len(ids)))
    head.save_pretrained(folder)
    return head


class LibraryReference:
    """Its training pass, whose step k reads the k-th token after the next: here a draft."""

    def __init__(self, speculators, head, model):
        self._head, self._model = head, reference_model(model)
        resolve = speculators.models.utils.resolve_target_layer_ids
        self._layers = resolve(head.config.eagle_aux_hidden_state_layer_ids, str(model))

    @torch.inference_mode()
    def logits(self, text, drafts):
        steps, tokens = [], text + drafts
        hook = self._head.lm_head.register_forward_hook(lambda _, __, out: steps.append(out))
        self._head(
            hidden_states=residual_streams(self._model, tokens[:-1], self._layers),
            input_ids=torch.tensor([tokens[1:]]),
            document_ids=torch.zeros(1, len(tokens) - 1, dtype=torch.long),
            ttt_steps=1 + len(drafts),
        )
        hook.remove()
        return spread(steps[-1][0, len(text) - 2], self._head.d2t)


@pytest.mark.parametrize("kind", HEADS)
def test_its_logits_are_the_librarys(speculators, model, kind, tmp_path, monkeypatch):
    head = write_head(speculators, tmp_path, model, *HEADS[kind])
    prompts, sampling = random_prompts([19, 3]), Sampling(max_tokens=16, temperature=3.0)
    config = {"spec_method": "eagle3", "spec_model": str(tmp_path)}
    with closing(load(model, **config)) as runner:
        plain = Driver(runner, drafts=[0]).tokens(prompts, sampling)
        passes = watch_drafts(runner, monkeypatch)
        answers = Driver(runner, drafts=[4, 2]).generate(prompts, sampling)
    assert [answer.token_ids for answer in answers] == plain
    assert 0 < sum(each.accepted for each in answers) < sum(each.drafted for each in answers)
    assert {len(each.drafts) for each in passes} == {0, 1, 2, 3}
    if kind == "a window":  # which in training, unlike in serving, stays put for later drafts
        passes = [each for each in passes if not each.drafts]
    assert_drafts_match(passes, LibraryReference(speculators, head, model))
