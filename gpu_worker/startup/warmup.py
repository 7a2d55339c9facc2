"""Dummy steps, run at start-up, that take every path a real step can and as much memory.

They serve twice: to measure what a step needs before the KV pool is sized, and to have every
kernel compiled before a request waits for one.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.speculation.draft_model import SHORT_LAG
from octavo_core.protocol.plan import Plan
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Sampling

_UNFUSED_TOKENS = 17  # with fewer, the products take in their norms and activations
_GREEDY = Sampling(max_tokens=1)
_RANDOM = replace(_GREEDY, temperature=1.0)
_COSTLIEST = replace(
    _RANDOM,
    top_k=2,
    top_p=0.9,
    min_p=0.1,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=1,
    prompt_logprobs=1,
)


def run_dummy_steps(runner: ModelRunner) -> None:
    """Each pipeline stage runs them by itself, on zeros."""
    model = runner.model_forward.model
    for plan in _plans(runner.spec):
        forward = runner.forward(plan, None if model.first_stage else _receive_zeros)
        if model.last_stage:
            runner.collect(forward).result()


def _receive_zeros(tensor: Tensor) -> None:
    tensor.zero_()


def _plans(spec: ReplicaSpec) -> Iterator[Plan]:
    budget, longest = spec.max_num_batched_tokens, spec.model.max_model_len - 1
    requests = min(spec.max_num_seqs, budget)

    # Every row samples, and the first ones share the rest of the budget.
    extra = np.clip(budget - requests - (longest - 1) * np.arange(requests), 0, longest - 1)
    yield dummy_plan(spec, _COSTLIEST, cached=[0] * requests, counts=(1 + extra).tolist())

    # Every row decodes with all its drafts, one of them at the end of the context.
    drafts = min(spec.spec_tokens, longest - 1, budget - 1)
    requests = min(requests, budget // (1 + drafts))
    cached = [longest - 1 - drafts] + [min(1, longest - 1 - drafts)] * (requests - 1)
    yield dummy_plan(spec, _COSTLIEST, cached, counts=[1] * requests, drafts=drafts)

    # A draft model has kernels of its own for one row alone, and for catching up on a prompt.
    for lag in (SHORT_LAG + 1, _UNFUSED_TOKENS) if drafts else ():
        yield dummy_plan(spec, _GREEDY, [min(lag, longest - 2)], counts=[1], drafts=1)

    for sampling in (_RANDOM, _GREEDY):
        yield dummy_plan(spec, sampling, cached=[0], counts=[min(2, longest, budget)])
        yield dummy_plan(spec, sampling, cached=[0], counts=[1])
