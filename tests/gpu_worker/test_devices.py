"""Whole runners on random weights, as a GPU runs them: graphs, 16 bits, every place for a draft.

Each test has a CPU twin, so that the test itself is known to work. None needs a download.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from octavo_core.api.sampling_params import SamplingParams
from octavo_core.protocol.request import End, Sampling
from octavo_core.structured.grammar import build_grammar
from octavo_core.text.tokenizer import Tokenizer
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.driving import Driver, load_with_graphs, poison, random_prompts
from tests.support.marks import each_device

pytestmark = each_device

# It has windows and capped scores, and this activation sends it to the transformers backend.
CONFIGS = {"gemma2": {"hidden_activation": "gelu"}}


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("llama", "bfloat16", 0.4),
        ("mistral", "float16", 0.05),
        ("qwen3_moe", "bfloat16", 0.4),
        ("qwen3_moe", "float32", 1e-3),
        ("gemma3", "bfloat16", 0.4),
        # These two run on the transformers backend.
        ("gemma2", "float32", 1e-3),
        ("gpt2", "bfloat16", 0.4),
    ],
)
def test_logprobs_follow_those_of_transformers(tmp_path, device, family, dtype, tolerance):
    # In 16 bits, rounding would send some tokens to other experts, so there each takes all five.
    routing = {"num_experts_per_tok": 5} if (family, dtype) == ("qwen3_moe", "bfloat16") else {}
    folder = write_checkpoint(tmp_path, family, **routing, **CONFIGS.get(family, {}))
    runner = load_with_graphs(folder, device, dtype=dtype, spec_method="ngram", spec_tokens=2)
    poison(runner.model_forward)
    prompts = random_prompts([2, 70, 11])
    sampling = Sampling(max_tokens=16, temperature=1.0, top_p=0.9, logprobs=0, prompt_logprobs=0)
    driver = Driver(runner, drafts=[0, 0, 2], max_num_batched_tokens=48)
    reference = reference_model(folder)
    for prompt, answer in zip(prompts, driver.generate(prompts, sampling), strict=True):
        tokens = prompt + answer.token_ids
        with torch.no_grad():
            table = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
        reported = np.concatenate([answer.prompt_logprobs.chosen, answer.logprobs.chosen])
        assert answer.end is End.LENGTH
        np.testing.assert_allclose(reported, table[range(len(table)), tokens[1:]], atol=tolerance)


def write_byte_tokenizer(folder):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    backend = Backend(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    return folder


def test_a_grammar_holds_with_drafts_and_steps_in_flight(tmp_path, device):
    words = write_byte_tokenizer(tmp_path / "tokenizer")
    folder = write_checkpoint(tmp_path / "model", tokenizer=words, vocab_size=259)
    runner = load_with_graphs(folder, device, spec_method="ngram", spec_tokens=3)
    model_spec, tokenizer = runner.spec.model, Tokenizer(runner.tokenizer_bundle)
    regex = r"(ab ){5}[0-9]{6}"
    free = Sampling(max_tokens=30, temperature=1.0, stop_ids=frozenset(model_spec.eos_ids))
    grammar = build_grammar(SamplingParams(regex=regex), model_spec, tokenizer)
    requests = [[1, 2], [3, 4, 5]], [free, replace(free, grammar=grammar)]

    plain = Driver(runner, window=1, drafts=[0]).tokens(*requests)
    answers = Driver(runner, window=3, drafts=[3]).generate(*requests)
    assert [answer.token_ids for answer in answers] == plain
    assert re.fullmatch(regex, tokenizer.decode(plain[1][:-1]))
    assert answers[1].accepted


def test_closing_one_runner_leaves_the_graphs_of_another_sound(tiny_folder, device):
    first, second = (load_with_graphs(tiny_folder, device, dtype="auto") for _ in range(2))
    requests = random_prompts([3, 2, 3]), Sampling(max_tokens=8)  # too short for a cache hit
    expected = Driver(second).tokens(*requests)
    first.close()
    assert Driver(second).tokens(*requests) == expected
