"""What the benchmarks share: models, prompts, Markdown tables, and readings of a process."""

import argparse
import multiprocessing
import random
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from octavo import SamplingParams

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIB = 2**20


def argument_parser(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def random_prompt(length: int, seed: int | None = None) -> list[int]:
    """Ids of ordinary tokens in SmolLM2's vocabulary. With no seed, no prefix cache holds them."""
    return random.Random(seed).choices(range(1000, 40_000), k=length)


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def cpu_seconds(pid: int | None = None) -> float:
    """Over all the threads of a process, by default this one."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def memory_bytes(field: str, pid: int | str = "self") -> int:
    """A field of Linux's /proc/PID/status, such as VmHWM, the peak, which psutil lacks."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """For readings of memory, which what an earlier one held or freed would distort."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
