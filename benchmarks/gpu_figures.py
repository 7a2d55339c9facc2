"""Every GPU figure, beside vLLM's on the same card, within a time limit.

    python benchmarks/gpu_figures.py --shapes qwen0.6b --vllm-python /its/venv/bin/python

The work is a list of jobs, most important first, each a process that has the card to itself
(gpu_jobs.py). One that fails or runs out of time costs only its own figures. Before them vLLM
compiles in all its settings side by side, so that each of its timed starts is a warm one. One shape
fits the default limit. A quantised one runs only W1 and W2, and gives their share of the limit.
Figures and logs reach the results folder as they come, and its table is rewritten after every job.
`--toy` runs the same jobs on a CPU at a scale whose figures mean nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple

import psutil
from gpu_report import ALL_SHAPES, VLLM_SETTINGS, Figures, Report, vllm_label, workloads_of
from rich.console import Console

from octavo.bench.presets import PRESETS, QUANTIZED_SHAPES, SHAPES, write_shape

TOY_SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
TOY_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TOY_DIVISOR = 16  # of every count and length
MOST_OF_THE_LIMIT = 0.5  # that one job may take, so that one that hangs leaves time for others
COMPILED_AT_ONCE = 4  # each holds its weights on the card
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Or it needs FlashInfer, which serves only top-k and top-p. It is timed on neither.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Job(NamedTuple):
    engine: str  # "Octavo", "LLM", "vLLM", "card", or "transformers", which checks Octavo's output
    shape: str
    start: str  # what to call its start time
    settings: dict[str, Any]
    only_starts: bool = False

    @property
    def label(self) -> str:
        return vllm_label(self.settings) if self.engine == "vLLM" else self.engine


def list_jobs(shapes: list[str], ours: dict[str, Any], vllm: list[dict[str, Any]]) -> list[Job]:
    """First all that the verdicts on W1 to W4 need, for one shape after another."""
    needed, rest = [], []
    for shape in shapes:
        peers = [Job("vLLM", shape, "warm start", settings) for settings in vllm]
        served = Job("Octavo", shape, "first start", ours)
        check = Job("transformers", shape, "start", {})
        if shape in QUANTIZED_SHAPES:  # the share of the limit needs no peer
            needed += [Job("card", shape, "start", {}), served, check, *peers]
            continue
        needed += [*peers[:1], served, check, *peers[1:]]
        rest += [Job("Octavo", shape, "warm start", ours, True), Job("LLM", shape, "start", ours)]
    return needed + rest


def describe(job: Job, results: Path, caches: Path, toy: bool) -> dict[str, Any]:
    """All that a job is told, in plain JSON, since vLLM's Python need not have Octavo."""
    config, divisor = ALL_SHAPES[job.shape] | (TOY_SHAPE if toy else {}), TOY_DIVISOR if toy else 1
    # vLLM keeps compiled code by the model's path, so the path is the same in every run.
    folder = write_shape(config, Path(gettempdir(), "octavo-shapes", job.shape + "-toy" * toy))
    names = {"LLM": ("W2",), "transformers": (), "card": ()}.get(
        job.engine, workloads_of(job.shape)
    )
    workloads = {}
    for name in () if job.only_starts else names:
        turns = [turn for [turn] in PRESETS[name].draw()]
        lengths = [(len(turn.prompt), turn.max_tokens) for turn in turns]  # type: ignore[arg-type]
        workloads[name] = {
            "lengths": [[-(-n // divisor) for n in pair] for pair in lengths[::divisor]],
            "temperature": PRESETS[name].params.temperature,
        }
    return job._asdict() | {
        "label": job.label,
        "folder": str(folder),
        "vocab_size": min(config["vocab_size"], 100_000),
        "workloads": workloads,
        "only_workloads": job.shape in QUANTIZED_SHAPES,
        "divisor": divisor,
        "device": "cpu" if toy else "cuda",
        "cache": str(caches / job.shape),
        "answers": str(results / f"answers-{job.shape}.jsonl"),
        "output": str(results / "figures.jsonl"),
    }


class Python(NamedTuple):
    executable: str
    environment: dict[str, str]

    def prints(self, code: str) -> tuple[str, str]:
        """The last line of its output, or else the last line of its error."""
        command = [self.executable, "-c", code]
        run = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        line = (run.stderr if run.returncode else run.stdout).strip().rpartition("\n")[2]
        return ("", line) if run.returncode else (line, "")

    def run_job(self, description: dict[str, Any], log: Path, seconds: float) -> str:
        command = [self.executable, "-u", str(Path(__file__).with_name("gpu_jobs.py"))]
        with log.open("wb") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            process = psutil.Popen(command, env=self.environment, **streams)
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


def vllm_python(executable: str, path: str) -> Python:
    """It never sees Octavo's PYTHONPATH: the two need different versions of llguidance."""
    return Python(executable, os.environ | VLLM_ENVIRONMENT | {"PYTHONPATH": path})


def run_jobs(
    jobs: list[Job], args: argparse.Namespace, ours: Python, theirs: Python, deadline: float
) -> Iterator[tuple[Job, str]]:
    """Gives each job with its fate: vLLM's compiles, side by side, and then `jobs` in turn."""
    compiles = [j._replace(start="compile", only_starts=True) for j in jobs if j.engine == "vLLM"]
    with TemporaryDirectory(prefix="octavo-figures-") as scratch:
        folders = args.results.resolve(), Path(scratch)
        work = [(job, describe(job, *folders, args.toy)) for job in compiles + jobs]

        def run(number: int) -> tuple[Job, str]:
            job, description = work[number]
            if (left := min(deadline - time.monotonic(), args.seconds * MOST_OF_THE_LIMIT)) <= 0:
                return job, "no time left"
            log = args.results / f"{number}-{job.engine}-{job.shape}.log"
            return job, (theirs if job.engine == "vLLM" else ours).run_job(description, log, left)

        with ThreadPoolExecutor(COMPILED_AT_ONCE) as pool:
            yield from list(pool.map(run, range(len(compiles))))
        yield from map(run, range(len(compiles), len(work)))


class Results:
    """The folder that a run fills. Jobs add to figures.jsonl and to their logs themselves."""

    def __init__(self, args: argparse.Namespace, about: dict[str, str]) -> None:
        self._args, self._about = args, about
        self.jobs: list[dict[str, Any]] = []
        self.text, self.failed = "", False

    def add(self, job: Job, fate: str) -> None:
        args, figures = self._args, self._read_figures()
        self.jobs.append(job._asdict() | {"fate": fate})
        named = {"/".join(key): values for key, values in figures.items()}
        record = self._about | {"jobs": self.jobs, "figures": named}
        (args.results / "results.json").write_text(json.dumps(record, indent=2) + "\n")

        reports = [Report(figures, shape, args.vllm_settings) for shape in args.shapes]
        console = Console(width=170, color_system=None, markup=False)
        with console.capture() as capture:
            console.print(*(report.table(args.toy) for report in reports))
        self.text = capture.get()
        (args.results / "results.md").write_text(f"On {self._about['card']}.\n{self.text}")
        self.failed |= fate.startswith("FAILED") or any(r.output_is_wrong() for r in reports)

    def _read_figures(self) -> Figures:
        figures: Figures = defaultdict(list)
        path = self._args.results / "figures.jsonl"
        for line in path.read_text().splitlines() if path.exists() else ():
            shape, engine, name, value = json.loads(line)
            figures[shape, engine, name].append(value)
        return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", choices=list(ALL_SHAPES), default=list(SHAPES))
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that runs vLLM")
    parser.add_argument("--vllm-path", default="", help="its PYTHONPATH, if it needs one")
    parser.add_argument(
        "--vllm-settings",
        type=json.loads,
        action="append",
        default=VLLM_SETTINGS,
        help="JSON of arguments for one more run of vllm.LLM, after those with each of "
        f"{json.dumps(VLLM_SETTINGS)}. Its best figure counts",
    )
    parser.add_argument(
        "--octavo-settings", type=json.loads, default={}, help="JSON of more worker settings"
    )
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--toy", action="store_true", help="try the script on a CPU")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(time.strftime("build/gpu-figures-%Y%m%d-%H%M%S")),
        help="a new or empty folder",
    )
    args = parser.parse_args()
    if any(args.results.glob("*")):  # an older run's figures would count as this one's
        parser.error(f"{args.results} is not empty, so give another --results")
    return args


def main() -> None:
    args, started = parse_arguments(), time.monotonic()
    ours = Python(sys.executable, dict(os.environ))
    theirs = vllm_python(args.vllm_python, args.vllm_path)
    card = "a CPU, at toy scale: these figures mean nothing"
    if not args.toy:
        card, error = ours.prints("import torch; print(torch.cuda.get_device_name())")
        if not card:
            sys.exit(f"PyTorch sees no GPU here ({error}). To try the script on a CPU, give --toy.")
    vllm, error = theirs.prints("import vllm; print(vllm.__version__)")
    peer = f"vLLM {vllm}" if vllm else f"no vLLM ({error})"
    print(f"On {card}, with {peer}. Results go to {args.results}.", flush=True)

    args.results.mkdir(parents=True, exist_ok=True)
    results = Results(args, {"card": card, "vllm": vllm})
    jobs = list_jobs(args.shapes, args.octavo_settings, args.vllm_settings if vllm else [])
    for job, fate in run_jobs(jobs, args, ours, theirs, started + args.seconds):
        results.add(job, fate)
        title = f"{job.label} {job.shape} {job.start}"
        print(f"{time.monotonic() - started:4.0f} s  {title}: {fate}", flush=True)
    print(results.text)
    sys.exit(results.failed)


if __name__ == "__main__":
    main()
