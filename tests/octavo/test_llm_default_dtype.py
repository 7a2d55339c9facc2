"""`LLM` shares torch with the user's program, which may have changed the default type."""

import pytest
import torch

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import Backends
from octavo import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import random_prompts

PARAMS = SamplingParams(max_tokens=8, top_p=0.9, top_k=40, seed=1, logprobs=2, ignore_eos=True)
SETTINGS = {"device": "cpu", "num_gpu_blocks_override": 64, "kernel_check": "strict"}
SLOW = [
    ("phi3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ("qwen3_5", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
    ("gpt_oss", {"dtype": "bfloat16"}),
    ("gemma4", {}),
]
CASES = [("deepseek_v3", {"quantization": "int8"})]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]


def answers(folder, settings, default):
    torch.set_default_dtype(default)
    try:
        with LLM(folder, max_num_batched_tokens=16, **SETTINGS, **settings) as llm:
            results = llm.generate(random_prompts([23, 3, 40]), PARAMS)
    finally:
        torch.set_default_dtype(torch.float32)
    return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in results]


@pytest.mark.parametrize("kernels", ["native", pytest.param("PyTorch", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_it_changes_no_bit(tmp_path, monkeypatch, family, settings, kernels):
    if kernels == "PyTorch":
        monkeypatch.setattr("gpu_worker.kernels.select.Backends", lambda _: Backends((TorchOps(),)))
    write_checkpoint(tmp_path, family)
    expected = answers(tmp_path, settings, torch.float32)
    assert answers(tmp_path, settings, torch.bfloat16) == expected
