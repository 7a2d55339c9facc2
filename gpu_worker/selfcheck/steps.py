"""Runs a short request through a loaded runner, to compare its replayed steps with eager ones.

The tokens are given and not sampled, so a near tie cannot send the two runs different ways. Each
pipeline stage runs by itself, on fixed hidden states.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.runner.model_runner import ModelRunner
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.request import Logprobs, Sampling

PROMPT_TOKENS = 11
DECODE_STEPS = 2
ALTERNATIVES = 20
# A graph pads its batch, so cuBLAS may sum in another order, and 16 bits then drift layer by layer.
HIDDEN_TOLERANCES = {4: 1e-3, 2: 0.15}  # on the relative error, by the bytes of the dtype
LOGPROB_TOLERANCES = {4: 1e-2, 2: 0.5}


@dataclass
class Probe:
    """What a runner gave at each step."""

    hidden: list[Tensor] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # for a request that asks for nothing else
    finite: bool = True


def probe(runner: ModelRunner) -> Probe:
    model, seen = runner.model_forward.model, Probe()
    generates = runner.request_table.generates
    receive = None if model.first_stage else _receive_fixed
    for plan in _plans(runner, Sampling(max_tokens=1, logprobs=ALTERNATIVES)):
        forward = runner.forward(plan, receive)
        seen.hidden.append(forward.states.hidden[: forward.inputs.layout.num_tokens].clone())
        if model.last_stage:
            result = runner.collect(forward).result()
            seen.logprobs += [result.logprobs[0]] if generates else []
            seen.finite &= not result.errors
    if generates and model.first_stage and model.last_stage:
        results: list[StepResult] = [
            runner.launch(plan).result() for plan in _plans(runner, Sampling(max_tokens=1))
        ]
        seen.tokens = [int(result.token_ids[0]) for result in results]
    seen.finite &= bool(torch.cat(seen.hidden).isfinite().all())
    return seen


def difference(replayed: Probe, eager: Probe) -> str | None:
    """How the two disagree, if by more than rounding."""
    actual, expected = torch.cat(replayed.hidden), torch.cat(eager.hidden)
    error = float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(1e-6))
    if not error <= HIDDEN_TOLERANCES[expected.itemsize]:
        return f"hidden states differ by {error:.2g} of their size"
    tolerance = LOGPROB_TOLERANCES[expected.itemsize]
    for own, wanted in zip(replayed.logprobs, eager.logprobs, strict=True):
        if not (gap := float(np.abs(own.top - wanted.top).max())) <= tolerance:
            return f"logprobs differ by {gap:.2g}"
    for token, wanted in zip(replayed.tokens, eager.logprobs, strict=False):
        near_best = wanted.top[0] >= wanted.top[0, 0] - tolerance
        # Where all the alternatives tie, so may tokens that are not among them.
        if token not in wanted.top_ids[0][near_best] and not near_best.all():
            return "the greedy token differs"
    return None


def _receive_fixed(tensor: Tensor) -> None:
    tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape).sin())


def _plans(runner: ModelRunner, sampling: Sampling) -> Iterator[Plan]:
    """A prompt, then one token at a time. Each plan admits the request anew, with its KV cached."""
    spec = runner.spec
    longest = min(PROMPT_TOKENS + DECODE_STEPS, spec.model.max_model_len - 1)
    longest = min(longest, spec.num_blocks // len(spec.kv_groups) * spec.model.block_size)
    prompt = max(1, min(longest - DECODE_STEPS, spec.max_num_batched_tokens))
    yield dummy_plan(spec, sampling, cached=[0], counts=[prompt], own_blocks=True)
    for cached in range(prompt, min(prompt + DECODE_STEPS, longest)):
        yield dummy_plan(spec, sampling, [cached], counts=[1], own_blocks=True)
