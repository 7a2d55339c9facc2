"""The scripts in benchmarks/ reach into the code, and so can fall behind it."""

import subprocess
import sys

import pytest

from gpu_worker.checkpoint.hub import fetch_tokenizer
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_engine import MODEL
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow


def python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=ROOT, text=True)


def test_every_benchmark_imports():
    paths = (ROOT / "benchmarks").glob("*/*.py")
    modules = [f"benchmarks.{path.parent.name}.{path.stem}" for path in paths]
    assert modules
    python("-c", f"import benchmarks.kernel_speed, benchmarks.soak, {', '.join(modules)}")


def test_the_speculation_benchmark_runs_on_the_loader_that_it_patches(tmp_path):
    sizes = {"vocab_size": 49_152, "max_position_embeddings": 512}
    model = write_checkpoint(tmp_path, tokenizer=fetch_tokenizer(MODEL), **sizes)
    flags = "--model", model, "--spec-model", model, "--max-tokens", 8
    table = python("-m", "benchmarks.engine.speculation", "speed", *flags)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    assert [(row[2], row[-1]) for row in rows[1:]] == [("n-gram", "0"), ("draft model", "0")] * 4
