"""Runs a kernel's cases on one backend."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.ops import Ops
from gpu_worker.platform.copies import Event
from gpu_worker.platform.device import is_cuda_fault, is_out_of_memory
from gpu_worker.selfcheck import layer_cases, step_cases
from gpu_worker.selfcheck.attention_cases import attention_cases
from gpu_worker.selfcheck.case import Case, Inputs, tolerance_of, worst_error
from gpu_worker.selfcheck.delta_net_cases import delta_net_cases
from gpu_worker.selfcheck.encoder_cases import encoder_cases
from gpu_worker.selfcheck.expert_cases import expert_cases
from gpu_worker.selfcheck.latent_cases import latent_cases
from gpu_worker.selfcheck.linear_cases import linear_cases
from gpu_worker.selfcheck.lora_cases import lora_cases
from gpu_worker.selfcheck.quantized_cases import quantized_expert_cases, quantized_linear_cases
from gpu_worker.selfcheck.shapes import KernelShapes
from octavo_core.errors import StartupError

CASES: dict[Kernel, Callable[[Ops, Inputs], Iterator[Case]]] = {
    Kernel.LINEAR: linear_cases,
    Kernel.EXPERTS: expert_cases,
    Kernel.QUANTIZED_LINEAR: quantized_linear_cases,
    Kernel.QUANTIZED_EXPERTS: quantized_expert_cases,
    Kernel.EMBEDDING: layer_cases.embedding_cases,
    Kernel.NORM: layer_cases.norm_cases,
    Kernel.ACTIVATION: layer_cases.activation_cases,
    Kernel.ATTENTION: attention_cases,
    Kernel.LATENT_ATTENTION: latent_cases,
    Kernel.DELTA_NET: delta_net_cases,
    Kernel.ENCODER: encoder_cases,
    Kernel.LORA: lora_cases,
    Kernel.BATCH: step_cases.batch_cases,
    Kernel.SAMPLING: step_cases.choice_cases,
}
TIMING_SECONDS = 0.1  # for each case


class Outcome(NamedTuple):
    case: str
    error: float
    problem: str | None  # None if it passed
    seconds: float = math.nan  # for one call, in a thorough check
    bytes_read: int = 0
    operations: int = 0


def check_kernel(
    kernel: Kernel, ops: Ops, shapes: KernelShapes, device: torch.device, thorough: bool = False
) -> Iterator[Outcome]:
    """An outcome for each case, up to the first that raises."""
    if kernel in (Kernel.BATCH, Kernel.SAMPLING) and not shapes.vocab_size:
        return
    tolerance, name = tolerance_of(shapes.dtype, device), "its set-up"
    try:
        for case in CASES[kernel](ops, Inputs(shapes, device, thorough)):
            name = case.name
            error = worst_error(case.run(), case.expected)
            allowed = tolerance + case.slack
            problem = f"an error of {error:.2g} where {allowed:g} is allowed"
            seconds = _time(case, device) if thorough else math.nan
            verdict = None if error <= allowed else problem
            yield Outcome(name, error, verdict, seconds, case.bytes_read, case.operations)
            name = f"the case after {name}"
    except Exception as error:  # a compiler can fail in any way
        if is_cuda_fault(error):
            raise
        if is_out_of_memory(error):
            raise StartupError(
                f"The check of the {kernel} kernel does not fit in the memory of {device}; free "
                "some, spread the model with --tensor-parallel-size, or pass --kernel-check off."
            ) from error
        yield Outcome(name, math.inf, describe(error))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(".: ")


def _time(case: Case, device: torch.device) -> float:
    calls, deadline, start = 0, time.monotonic() + TIMING_SECONDS, Event(device)
    while not calls or time.monotonic() < deadline:
        case.run()
        calls += 1
    (end := Event(device)).wait()
    return end.seconds_since(start) / calls
