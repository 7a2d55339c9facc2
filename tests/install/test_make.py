"""The Makefile in a new clone, on a machine that lacks something."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from octavo import Client, SamplingParams
from tests.deploy.tiny import NEW_TOKENS, PROMPT
from tests.install.environments import copy_checkout
from tests.support.programs import ROOT
from tests.support.services import Service, free_port, wait_for


@pytest.fixture
def bare(tmp_path):
    """A PATH with no C compiler, grpcurl or conda."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("make", "bash", "dirname", "echo", "sed", "touch"):
        (folder / name).symlink_to(shutil.which(name))
    return {"PATH": str(folder), "CC": "", "MAKEFLAGS": ""}


@pytest.fixture
def clone(tmp_path):
    """As much of one as `make` reads before it installs."""
    folder = tmp_path / "clone"
    (folder / "scripts").mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "scripts/fetch_tools.sh"):
        shutil.copy(ROOT / name, folder / name)
    return folder


def refusal(clone, env, target):
    command = ["make", target, f"PYTHON={sys.executable}"]
    ran = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
    assert ran.returncode == 2
    assert not (clone / ".venv").exists()
    return ran.stderr


@pytest.mark.parametrize(
    ("defect", "advice"),
    [
        ("sys.version_info = (3, 10, 12)", "needs Python 3.11 or later"),
        ("sys.modules['ensurepip'] = None", f"install python3.{sys.version_info.minor}-venv"),
    ],
)
def test_an_unfit_python_is_refused_before_it_makes_an_environment(clone, bare, defect, advice):
    (clone / "sitecustomize.py").write_text(f"import sys; {defect}")
    assert advice in refusal(clone, bare | {"PYTHONPATH": str(clone)}, "serve")


def test_the_programs_that_tests_lack_are_named_before_anything_is_installed(clone, bare):
    said = refusal(clone, bare, "test")
    assert "need redis-server grpcurl helm " in said
    assert "install micromamba (https://" in said


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_make_serve_needs_no_compiler_and_says_what_is_missing(cluster, clone, bare, tiny):
    ports = free_port(), free_port()
    flags = "ARGS=--device cpu --port {} --grpc-port {}".format(*ports)
    command = ["make", "serve", f"PYTHON={sys.executable}", f"MODEL={tiny.folder}", flags]
    env = bare | {"PYTHONPATH": ""}
    make = Service(command, clone.parent / "log", *ports, env=env, cwd=copy_checkout(clone))
    cluster.services.append(make)
    wait_for(lambda: make.healthy() or make.process.poll() is not None, timeout=1500)
    make.ready()
    [server] = psutil.Process(make.process.pid).children()
    try:
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        with Client(make.grpc_address) as client:
            assert list(client.generate(PROMPT, params).outputs[0].token_ids) == tiny.answer
        wait_for(lambda: "Octavo is serving" in make.log)
    finally:
        server.send_signal(signal.SIGTERM)
    assert make.wait() == 0
    assert "install gcc or clang" in make.log
    assert "grpcurl is not on PATH" in make.log
