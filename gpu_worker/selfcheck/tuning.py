"""Makes a GPU backend's choices: of the candidates that are right, the fastest on this card."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import Backends
from gpu_worker.platform.device import is_cuda_fault, is_out_of_memory
from gpu_worker.selfcheck.case import Case, Inputs, Result, tolerance_of, worst_error
from gpu_worker.selfcheck.choice_cache import ChoiceCache
from gpu_worker.selfcheck.kernels import describe
from gpu_worker.selfcheck.shapes import KernelShapes

logger = logging.getLogger(__name__)

ROUNDS = 2  # through the candidates, so that the first does not pay for waking the card
MARGIN = 0.98  # of the first candidate's time, which another has to get under


def tune(
    backends: Backends, models: Sequence[KernelShapes], device: torch.device
) -> dict[tuple[Kernel, str], str]:
    """Gives the problem of each kernel, with its backend's name, that has no right candidate.

    It has no collectives, so ranks may differ in what they have to time and what they have cached.
    """
    if (ops := backends.tunable) is None:
        return {}
    from gpu_worker.selfcheck.trials import trials  # it imports Triton

    started, problems = time.monotonic(), {}
    tuner = Tuner(ops.choices, ChoiceCache(device, ops.choices.processors))
    for shapes in models:
        tolerance = tolerance_of(shapes.dtype, device)
        for trial in trials(ops, Inputs(shapes, device, thorough=False)):
            if problem := tuner.decide(trial.choice, trial.cases, tolerance, trial.chain):
                problems[trial.kernel, ops.name] = problem
    torch.cuda.empty_cache()  # or the weights would pin what the cases have left
    if tuner.timed:
        seconds, folder = time.monotonic() - started, tuner.cache.folder
        logger.info("Timed %d choices of kernel in %.1f s, for %s.", tuner.timed, seconds, folder)
    return problems


class Tuner:
    def __init__(self, choices: Choices, cache: ChoiceCache) -> None:
        self.cache = cache
        self.timed = 0
        self._choices = choices

    def decide(
        self,
        choice: Choice[Any],
        make_cases: Callable[[], list[Case]],
        tolerance: float,
        chain: int = 1,
    ) -> str | None:
        """Says what is wrong if no candidate is right.

        A cached winner is checked again, since the start-up check does not reach every one.
        """
        winner = self.cache.read(choice) if len(choice.candidates) > 1 else 0
        if winner == 0:  # which the start-up check covers
            return None
        problems: dict[int, str | None] = {}
        try:
            cases = make_cases()
            if winner is None or self._problem(choice, winner, cases, tolerance):
                self._count_timing()
                self._choices[choice] = choice.candidates[0]  # making a case may run it
                chains = list(zip(cases, *(make_cases() for _ in range(chain - 1)), strict=True))
                for index in range(len(choice.candidates)):
                    problems[index] = self._problem(choice, index, cases, tolerance)
                if all(problems.values()):
                    self._choices[choice] = choice.candidates[0]
                    return problems[0]
                winner = self._fastest(choice, _right(problems), chains)
                self.cache.write(choice, winner)
        except Exception as error:  # memory may run out, and a capture can fail in any way
            if is_cuda_fault(error):
                raise
            logger.warning("Kernels are not timed for: %s (%s).", choice.name, describe(error))
            self._choices[choice] = choice.candidates[min(_right(problems), default=0)]
            return None if _right(problems) else problems.get(0)
        self._choices[choice] = choice.candidates[winner]
        return None

    def _count_timing(self) -> None:
        if not self.timed:
            logger.info("Timing kernels on this card. Later starts reuse the results.")
        self.timed += 1

    def _fastest(
        self, choice: Choice[Any], indices: list[int], chains: Sequence[Sequence[Case]]
    ) -> int:
        seconds = dict.fromkeys(indices, math.inf)
        for index in indices * ROUNDS if len(indices) > 1 else ():
            self._choices[choice] = choice.candidates[index]
            mean = statistics.geometric_mean(gpu_seconds(partial(_run, each)) for each in chains)
            seconds[index] = min(seconds[index], mean * (1 if index else MARGIN))
        return min(seconds, key=seconds.__getitem__)

    def _problem(
        self, choice: Choice[Any], index: int, cases: list[Case], tolerance: float
    ) -> str | None:
        self._choices[choice] = candidate = choice.candidates[index]
        try:
            error, name = max((_error_of(case), case.name) for case in cases)
        except Exception as failure:  # a tile may not fit, or a library not support this card
            if is_cuda_fault(failure) or is_out_of_memory(failure):
                raise
            logger.info("%s is left out of: %s (%s).", candidate, choice.name, describe(failure))
            return f"{choice.name}: {describe(failure)}"
        if error <= tolerance:
            return None
        problem = f"{name}: an error of {error:.2g} where {tolerance:g} is allowed"
        logger.warning("%s is left out of: %s (%s).", candidate, choice.name, problem)
        return problem


def _run(chain: Sequence[Case]) -> list[Result]:
    return [case.run() for case in chain]


def _error_of(case: Case) -> float:
    result = case.run()
    error = worst_error(result, case.expected)
    # The next candidate may be given this memory, and must not pass by leaving it as it is.
    for tensor in result if isinstance(result, tuple) else (result,):
        tensor.fill_(math.nan)
    return error


def _right(problems: dict[int, str | None]) -> list[int]:
    return [index for index, problem in problems.items() if problem is None]


def gpu_seconds(work: Callable[[], object], milliseconds: int = 8) -> float:
    """The median of one call, replayed from a graph with a cold cache, as a step runs it."""
    from triton.testing import do_bench

    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(torch.cuda.current_device())
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return float(do_bench(graph.replay, 1, milliseconds, return_mode="median")) / 1e3


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for each card, since cuBLAS keeps a workspace for every stream that it has used."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
