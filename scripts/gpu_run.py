"""Runs the `gpu` tests, the kernel benchmark or a model's figures on a GPU machine with no network.

    python3 scripts/gpu_run.py download          # beforehand, on a machine with a network
    python3 scripts/gpu_run.py tests
    python3 scripts/gpu_run.py kernels
    python3 scripts/gpu_run.py figures qwen0.6b --vllm-path FOLDER

The GPU machine needs this checkout with its .gpu-wheels folder, Python 3.12 with its headers, a C
compiler, torch 2.11, Triton 3.6, transformers 5.17, grpcio 1.84, Pillow, sentence-transformers and
pytest. Nothing is installed there. A run ends within --seconds, and writes its results as they
come. Further arguments go to pytest, benchmarks/kernel_speed.py or benchmarks/gpu_figures.py.
"""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
# In two folders, so that a run of the figures can leave the larger one behind.
SERVER_WHEELS, TEST_WHEELS = ROOT / ".gpu-wheels/server", ROOT / ".gpu-wheels/tests"
# What the files that hold `gpu` tests import, and what runs them side by side.
TEST_TOOLS = ["hypothesis", "openai", "scipy"]
TEST_TOOLS += ["pytest-asyncio", "pytest-reportlog", "pytest-timeout", "pytest-xdist"]
# The same, but fetched without their requirements, which would bring torch and CUDA.
BARE_TEST_TOOLS = ["peft", "accelerate", "compressed-tensors", "loguru"]
# The GPU machine's own, with the large packages that they bring.
PRESENT = {"torch", "triton", "transformers", "grpcio", "pytest"}
PRESENT |= {"numpy", "tokenizers", "safetensors", "huggingface-hub", "pillow"}
GRPCIO = "grpcio==1.84.*"  # the health and reflection packages refuse a grpcio older than they are
GLIBC_MINORS = range(17, 32)  # llguidance needs 2.31

# The mark, and the decorators in tests/support/marks.py that give it.
MARKS_GPU = re.compile(r"\b(mark\.gpu|each_device|triton_only)\b")
ALONE = "gpu(alone=True)"  # tests that need much of the card's memory
MAX_WORKERS = 12  # each has a CUDA context of its own
GRACE_SECONDS = 15  # for pytest to print its failures once it is interrupted


def package_name(text: str) -> str:
    """Of a requirement, or of a wheel's distribution."""
    return re.split(r"[^\w.-]", text)[0].lower().replace("_", "-")


def download(python_version: str, machine: str, have: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needs = project["dependencies"] + extras["worker"] + extras["gpu"]
    server = [need for need in needs if package_name(need) not in PRESENT]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", GRPCIO]
    pip += ["--python-version", python_version, *(f"--platform={p}_{machine}" for p in platforms)]
    tested = (ROOT / "constraints.txt").read_text().splitlines()
    taken = PRESENT | set(map(package_name, have))
    with TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("\n".join(pin for pin in tested if not pin.startswith("grpcio")))
        tests = [server + TEST_TOOLS, ["--no-deps", *BARE_TEST_TOOLS]]
        for folder, fetches in [(SERVER_WHEELS, [server]), (TEST_WHEELS, tests)]:
            for wanted in fetches:
                subprocess.run([*pip, "-c", constraints, "--dest", scratch, *wanted], check=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            for wheel in Path(scratch).glob("*.whl"):
                if (name := package_name(wheel.name.partition("-")[0])) not in taken:
                    taken.add(name)
                    shutil.copy(wheel, folder)
            sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
            print(f"{folder}: {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB")


def unpack(folders: list[Path], site: Path) -> dict[str, str]:
    """Gives the environment in which Python finds those wheels and this checkout."""
    for folder in folders:
        if not (wheels := list(folder.glob("*.whl"))):
            sys.exit(f"{folder} has no wheels; run `download` where there is a network.")
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:  # the machine need not have pip
                archive.extractall(site)
    # Absolute, because the services start with -P and in other folders.
    return os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}", "HF_HUB_OFFLINE": "1"}


def gpu_test_files(tests: Path) -> list[Path]:
    """Found by reading, since importing the others would need all of the suite's packages.

    A test gets the mark in its own file, or from a conftest.py that gives it to a fixture.
    """
    marked = {path for path in tests.rglob("*.py") if MARKS_GPU.search(path.read_text())}
    files = {path for path in marked if path.name.startswith("test_")}
    for conftest in marked - files:
        for decorator in conftest.read_text().split("@pytest.fixture")[1:]:
            arguments, fixture = re.split(r"\ndef (\w+)", decorator)[:2]
            if MARKS_GPU.search(arguments):
                below = conftest.parent.rglob("test_*.py")
                files |= {path for path in below if re.search(rf"\b{fixture}\b", path.read_text())}
    return sorted(files)


def run_until(deadline: float, command: list[str], env: dict[str, str], log: Path) -> str:
    """Gives "passed", "FAILED" or "RAN OUT OF TIME". No process of the command outlives it."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return "FAILED" if process.wait(deadline - GRACE_SECONDS - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "RAN OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_tests(args: argparse.Namespace, more: list[str], site: Path, deadline: float) -> bool:
    # The reference models are tiny, and every worker would otherwise start a thread for each core.
    env = unpack([SERVER_WHEELS, TEST_WHEELS], site) | {"OMP_NUM_THREADS": "2"}
    # With no GPU every test would be skipped, and pytest would call that success.
    probe = "import torch; print('On', torch.cuda.get_device_name(), 'with', torch.__version__)"
    if subprocess.run([sys.executable, "-c", probe], env=env).returncode:
        sys.exit("PyTorch sees no GPU here.")
    files = gpu_test_files(ROOT / "tests")
    # Those that run alone are few, so they go first and cannot be crowded out.
    phases = {
        "alone": ["-m", ALONE, *(str(path) for path in files if ALONE in path.read_text())],
        "parallel": ["-m", f"gpu and not {ALONE}", "-n", str(args.workers), *map(str, files)],
    }
    args.results.mkdir(parents=True, exist_ok=True)
    fates = []
    for name, selection in phases.items():
        log, records = args.results / f"{name}.log", args.results / f"{name}.jsonl"
        print(f"Running the {name} tests; see {log}.", flush=True)
        pytest = [sys.executable, "-u", "-m", "pytest", "-v", f"--report-log={records}"]
        fates.append(run_until(deadline, [*pytest, *selection, *more], env, log))
        print(f"{fates[-1]}:", *log.read_text(errors="replace").splitlines()[-1:], flush=True)
    return set(fates) == {"passed"}


def run_kernels(args: argparse.Namespace, more: list[str], site: Path, deadline: float) -> bool:
    env, log = unpack([SERVER_WHEELS], site), args.results / "kernels.log"
    args.results.mkdir(parents=True, exist_ok=True)
    print(f"Timing the kernels; see {log}.", flush=True)
    command = [sys.executable, str(ROOT / "benchmarks/kernel_speed.py"), "--device", "cuda", *more]
    fate = run_until(deadline, command, env, log)
    print(log.read_text(errors="replace"), "" if fate == "passed" else fate, sep="")
    return fate == "passed"


def run_figures(args: argparse.Namespace, more: list[str], site: Path, deadline: float) -> bool:
    env = unpack([SERVER_WHEELS], site)
    command = [sys.executable, str(ROOT / "benchmarks/gpu_figures.py"), "--shapes", args.model]
    command += ["--results", str(args.results), "--seconds", str(deadline - time.monotonic())]
    return subprocess.run([*command, *more], env=env).returncode == 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    fetch = commands.add_parser("download", help="fill .gpu-wheels")
    fetch.add_argument("--python-version", default="3.12", help="the GPU machine's")
    fetch.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    fetch.add_argument("--have", nargs="+", default=[], help="more packages that it has already")
    tests = commands.add_parser("tests", help="run the `gpu` tests", allow_abbrev=False)
    tests.add_argument("--workers", type=int, default=min(MAX_WORKERS, os.cpu_count() or 1))
    kernels = commands.add_parser("kernels", help="time each kernel", allow_abbrev=False)
    figures = commands.add_parser("figures", help="time one model", allow_abbrev=False)
    figures.add_argument("model", help="qwen0.6b, llama8b, llama8b-fp8 or llama8b-int4")
    for command, run in [(tests, run_tests), (kernels, run_kernels), (figures, run_figures)]:
        results = str(ROOT / "build" / time.strftime("gpu-run-%Y%m%d-%H%M%S"))
        command.add_argument("--results", type=lambda path: Path(path).resolve(), default=results)
        command.add_argument("--seconds", type=float, default=570, help="the time limit")
        command.set_defaults(run=run)
    return parser


def main() -> None:
    parser = make_parser()
    args, more = parser.parse_known_args()
    if args.command == "download":
        parser.parse_args()  # it has nobody to pass further arguments to
        download(args.python_version, args.machine, args.have)
        return
    deadline = time.monotonic() + args.seconds
    with TemporaryDirectory(prefix="octavo-wheels-") as site:
        sys.exit(not args.run(args, more, Path(site), deadline))


if __name__ == "__main__":
    main()
