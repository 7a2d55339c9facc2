"""The kernels at the two ends of a step, on the start-up check's cases."""

from types import SimpleNamespace

import pytest
import torch

from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.selfcheck.kernels import check_kernel
from tests.support.driving import step_shapes


def problems(kernel, ops, vocab_size, device="cpu"):
    outcomes = list(check_kernel(kernel, ops, step_shapes(vocab_size), torch.device(device)))
    assert outcomes
    return {each.case: each.problem for each in outcomes if each.problem}


def test_writes_drafts_and_batches_are_the_references(backend):
    assert problems(Kernel.BATCH, backend.ops, 131, backend.device) == {}


@pytest.mark.parametrize("vocab_size", [131, 8200])
def test_chosen_tokens_and_logprobs_are_the_references(backend, vocab_size):
    assert problems(Kernel.SAMPLING, backend.ops, vocab_size, backend.device) == {}


@pytest.mark.parametrize(
    "ignored",
    [
        "prompt_lens",
        "logprob_counts",
        "logprob_id_counts",
        "bias_counts",
        "min_lens",
        "bad_counts",
        "restricted",
        "penalised",
        "temperatures",
        "seeds",
        "drafted",
        "indices",
    ],
)
def test_a_kernel_that_ignores_one_input_fails_the_check(ignored):
    def choose(logits, table, settings, samples, results, bitmask, drafting):
        for tensors in (table, *settings, bitmask):
            if hasattr(tensors, ignored):
                getattr(tensors, ignored).zero_()
        TorchOps().choose(logits, table, settings, samples, results, bitmask, drafting)

    ops = SimpleNamespace(sample=TorchOps.sample, choose=choose)
    assert "an error of" in problems(Kernel.SAMPLING, ops, 131)["every setting"]
