"""A large eager step takes only its sampled tokens through the last MLP."""

import numpy as np
import pytest
import torch

from gpu_worker.layers.decoder_layer import DecoderLayer
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, load, random_prompts
from tests.support.marks import each_device

PROMPTS = random_prompts([120, 7, 150])


def first_step(folder, device, sampling, monkeypatch):
    """The answers, and how many tokens came out of each layer in the step that had the prompts."""
    runner = load(folder, device=device, enforce_eager=True, max_num_batched_tokens=512)
    heights, layer = [], DecoderLayer.__call__

    def watched(*arguments):
        heights.append(len((result := layer(*arguments))[0]))
        return result

    monkeypatch.setattr(DecoderLayer, "__call__", watched)
    answers = Driver(runner).generate(PROMPTS, sampling)
    return answers, heights[: len(runner.model_forward.model.layers)]


@each_device
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_last_mlp_skips_tokens_that_nobody_reads(tmp_path, family, device, monkeypatch):
    folder = write_checkpoint(tmp_path, family)
    answers, heights = first_step(folder, device, Sampling(max_tokens=4), monkeypatch)
    assert heights[-2:] == [277, 3]
    reference = reference_model(folder)
    assert [each.token_ids for each in answers] == [greedy(reference, p, 4) for p in PROMPTS]


@torch.inference_mode()
def test_prompt_logprobs_still_get_every_token(tmp_path, monkeypatch):
    folder, sampling = write_checkpoint(tmp_path), Sampling(max_tokens=1, prompt_logprobs=0)
    answers, heights = first_step(folder, "cpu", sampling, monkeypatch)
    assert heights[-1] == 277
    prompt = torch.tensor(PROMPTS[-1])
    logprobs = reference_model(folder)(prompt[None]).logits[0, :-1].log_softmax(1)
    expected = logprobs.gather(1, prompt[1:, None])[:, 0]
    np.testing.assert_allclose(answers[-1].prompt_logprobs.chosen, expected, atol=1e-3)
