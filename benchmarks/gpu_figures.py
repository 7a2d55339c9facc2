"""Every GPU figure of docs/performance.md, on one card, within a time limit.

    python benchmarks/gpu_figures.py --vllm-python /path/to/its/venv/bin/python

The work is a list of jobs, most important first, each a process that has the card to itself
(gpu_jobs.py). One that fails or runs out of time costs only its own figures. `--toy` runs the
same jobs on a CPU at a scale whose figures mean nothing.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Any, NamedTuple

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from octavo.bench.presets import PRESETS, SHAPES, write_shape

LARGE, SMALL = "llama8b", "qwen0.6b"
WORKLOADS = ("W1", "W2", "W3", "W4")
# Octavo's speed over vLLM's.
TARGETS = {
    LARGE: {"W1": 1.10, "W2": 1.05, "W3": 1.05, "W4": 1.00, "warm start": 3.0},
    SMALL: {"W1": 1.75, "W2": 1.15, "W3": 1.20, "W4": 1.00, "warm start": 3.0},
}
TOY_SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
TOY_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TOY_DIVISOR = 16  # of every count and length
DEFAULT_VLLM_SETTINGS = [{}, {"attention_backend": "TRITON_ATTN"}]

Figures = dict[tuple[str, str, str], list[float]]  # by shape, engine and name


class Job(NamedTuple):
    engine: str  # "Octavo", "LLM" or "vLLM"
    shape: str
    start: str  # what to call its start time; a warm start measures nothing else
    settings: dict[str, Any]


class Bound(NamedTuple):
    least: float = -float("inf")
    most: float = float("inf")

    def __str__(self) -> str:
        return f"at most {self.most:g}" if self.most < float("inf") else f"at least {self.least:g}"


def list_jobs(shapes: list[str], vllm_settings: list[dict[str, Any]]) -> list[Job]:
    first, *more = vllm_settings or [None]
    engines = {"Octavo": {}} | ({} if first is None else {"vLLM": first})
    jobs = [Job(e, shape, "first start", s) for shape in shapes for e, s in engines.items()]
    jobs += [Job("LLM", shape, "start", {}) for shape in shapes]
    jobs += [Job(e, shape, "warm start", s) for shape in shapes for e, s in engines.items()]
    # The small model first: it is the one whose speed depends on settings.
    return jobs + [Job("vLLM", shape, "other start", s) for s in more for shape in shapes[::-1]]


def describe(job: Job, scratch: Path, toy: bool) -> dict[str, Any]:
    """All that a job is told, in plain JSON, since vLLM's Python need not have Octavo."""
    config, divisor = SHAPES[job.shape] | (TOY_SHAPE if toy else {}), TOY_DIVISOR if toy else 1
    # vLLM keeps compiled code by the model's path, so the path is the same in every run.
    folder = write_shape(config, Path(gettempdir(), "octavo-shapes", job.shape + "-toy" * toy))
    names = {"Octavo": WORKLOADS, "vLLM": WORKLOADS, "LLM": ("W2",)}[job.engine]
    workloads = {}
    for name in () if job.start == "warm start" else names:
        turns = [turn for [turn] in PRESETS[name].draw()]
        lengths = [(len(turn.prompt), turn.max_tokens) for turn in turns]  # type: ignore[arg-type]
        workloads[name] = {
            "lengths": [[-(-n // divisor) for n in pair] for pair in lengths[::divisor]],
            "temperature": PRESETS[name].params.temperature,
        }
    return job._asdict() | {
        "folder": str(folder),
        "vocab_size": min(config["vocab_size"], 100_000),
        "workloads": workloads,
        "divisor": divisor,
        "device": "cpu" if toy else "cuda",
        "triton_cache": str(scratch / f"triton-{job.shape}"),
        "output": str(scratch / "figures.jsonl"),
    }


def run_job(python: str, description: dict[str, Any], log: Path, seconds: float) -> str:
    command = [python, str(Path(__file__).with_name("gpu_jobs.py"))]
    with log.open("wb") as output:
        process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        try:
            process.communicate(json.dumps(description).encode(), timeout=seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                _kill_tree(process)
    return f"FAILED; see {log}" if process.returncode else "done"


def _kill_tree(process: psutil.Popen) -> None:
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=10)


def read_figures(path: Path) -> Figures:
    figures: Figures = defaultdict(list)
    for line in path.read_text().splitlines() if path.exists() else ():
        shape, engine, name, value = json.loads(line)
        figures[shape, engine, name].append(value)
    return figures


def in_own_unit(name: str, seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if name not in WORKLOADS:
        return f"{seconds:.1f} s"
    turns = [turn for [turn] in PRESETS[name].draw()]
    if name == "W1":
        return f"{1000 * seconds / turns[0].max_tokens:.2f} ms a token"
    if name == "W4":
        return f"{sum(len(t.prompt) for t in turns) / seconds:,.0f} in/s"  # type: ignore[arg-type]
    return f"{sum(turn.max_tokens for turn in turns) / seconds:,.0f} out/s"


def rows(figures: Figures, shape: str) -> Iterator[tuple[str, str, float | None, Bound | None]]:
    """What was measured, the raw figures, the result, and the target for it."""

    def best(name: str, engine: str = "Octavo") -> float | None:
        return min(figures.get((shape, engine, name), ()), default=None)

    def over(a: float | None, b: float | None) -> float | None:
        return None if a is None or b is None else a / b

    def on(only: str, bound: Bound) -> Bound | None:
        return bound if shape == only else None

    for name, target in TARGETS[shape].items():
        ours, theirs = best(name), best(name, "vLLM")
        raw = f"{in_own_unit(name, ours)} against {in_own_unit(name, theirs)}"
        yield f"{name}, times vLLM's speed", raw, over(theirs, ours), Bound(least=target)
    yield "Start with no kernel compiled, s", "", best("first start"), None
    split = over(best("W2"), best("W2", "LLM"))
    yield "W2, time served over time in LLM", "", split, Bound(most=1.03)
    for name in ("W1", "greedy"):
        title = f"Device busy, {'one stream' if name == 'W1' else 'batch of 256'}"
        yield title, "", best(f"{name} busy"), on(LARGE, Bound(least=0.97))
    yield "Mixed steps, share of time in kernels", "", best("mixed kernels", "LLM"), None
    yield "Kernels compiled while serving", "", best("compiled"), Bound(most=0)
    sampling = over(best("truncated"), best("greedy"))
    yield "top-k and top-p over greedy, at 256", "", sampling, on(LARGE, Bound(most=1.05))
    yield "Long prefill, fewest tokens to a stream", "", best("fewest tokens"), Bound(least=4)
    yield "Long prefill, longest silence over its time", "", best("silence"), Bound(most=0.5)


def tabulate(figures: Figures, shape: str, toy: bool) -> Table:
    table = Table(shape, "", "result", "target", "", box=box.MARKDOWN)
    for title, raw, value, bound in rows(figures, shape):
        verdict = ""
        if value is not None and bound and not toy:
            verdict = "met" if bound.least <= value <= bound.most else "MISSED"
        result = "unmeasured" if value is None else f"{value:.3f}".rstrip("0").rstrip(".")
        table.add_row(title, "" if toy else raw, result, str(bound or ""), verdict)
    return table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--vllm-python", default=sys.executable, help="one that can import vllm")
    parser.add_argument(
        "--vllm-settings",
        type=json.loads,
        action="append",
        help="JSON of more arguments for vllm.LLM. Repeat it, and vLLM's best figure counts. "
        f"By default, each of {json.dumps(DEFAULT_VLLM_SETTINGS)}",
    )
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--toy", action="store_true", help="try the script on a CPU")
    parser.add_argument("--output-json", type=Path, help="every figure, and each job's fate")
    return parser.parse_args()


def _prints(python: str, code: str) -> str:
    with suppress(OSError):
        return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()
    return ""


def main() -> None:
    args, started = parse_arguments(), time.monotonic()
    card = "a CPU, at toy scale: these figures mean nothing"
    if not args.toy:
        card = _prints(sys.executable, "import torch; print(torch.cuda.get_device_name())")
        if not card:
            sys.exit("PyTorch sees no GPU here. To try the script on a CPU, give --toy.")
    vllm = _prints(args.vllm_python, "import vllm; print(vllm.__version__)")
    print(f"On {card}.", f"vLLM {vllm}." if vllm else f"{args.vllm_python} cannot import vllm.")

    scratch, fates = Path(mkdtemp(prefix="octavo-figures-")), []
    settings = (args.vllm_settings or DEFAULT_VLLM_SETTINGS) if vllm else []
    for number, job in enumerate(list_jobs(args.shapes, settings)):
        fate, python = "no time left", args.vllm_python if job.engine == "vLLM" else sys.executable
        if (left := started + args.seconds - time.monotonic()) > 0:
            fate = run_job(
                python, describe(job, scratch, args.toy), scratch / f"{number}.log", left
            )
        fates.append(job._asdict() | {"fate": fate})
        title = f"{job.engine} {job.shape} {job.start} {job.settings or ''}"
        print(f"{time.monotonic() - started:4.0f} s  {title.strip()}: {fate}", flush=True)

    figures = read_figures(scratch / "figures.jsonl")
    for shape in args.shapes:
        Console(width=140).print(tabulate(figures, shape, args.toy))
    if args.output_json:
        named = {"/".join(key): values for key, values in figures.items()}
        record = {"card": card, "vllm": vllm, "jobs": fates, "figures": named}
        args.output_json.write_text(json.dumps(record, indent=2) + "\n")
    sys.exit(any(each["fate"].startswith("FAILED") for each in fates))


if __name__ == "__main__":
    main()
