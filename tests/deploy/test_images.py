"""The Dockerfile. Its own commands build each image's Python environment, in a folder."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.deploy.dockerfile import image, instructions, variables
from tests.install.environments import HEAVY, Environment, copy_checkout, run
from tests.support.programs import ROOT

OWN_PATH = re.compile(r"(?<![\w/])/(source|dist|opt/octavo)\b")
# These change the system, so only a real build can run them.
SYSTEM_COMMANDS = ("useradd ", "apt-get ", "install --directory ")


def context_names():
    """The files and folders that .dockerignore lets into a build."""
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert lines[0] == "*"
    return {line[1:] for line in lines if line[0] == "!"}


def test_a_build_sees_what_the_wheel_needs_and_nothing_else():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    files = {"pyproject.toml", "constraints.txt", "LICENSE", settings["project"]["readme"]}
    assert context_names() == files | set(packages)


@pytest.mark.parametrize("target", ["core", "worker"])
def test_images_run_as_a_user_that_kubernetes_can_tell_from_root(target):
    assert int(image(target).user.partition(":")[0]) > 0


class Builder:
    """A fake `docker build`. A new virtual environment is the base image."""

    def __init__(self, folder):
        self._folder, self._context = folder, folder / "context"
        for entry in copy_checkout(self._context).iterdir():
            if entry.name not in context_names():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        run(sys.executable, "-m", "venv", folder / "python", cwd=folder)
        self.log = ""
        self.build("build")

    def build(self, stage, **arguments):
        root = cwd = self._folder / stage
        root.mkdir()
        env = os.environ | {"PATH": f"{self._folder}/python/bin:{os.defpath}", "PYTHONPATH": ""}
        for keyword, text in instructions(stage):
            inside = OWN_PATH.sub(rf"{root}/\1", text)
            if keyword == "RUN" and not text.startswith(SYSTEM_COMMANDS):
                self.log += run("/bin/sh", "-c", inside, cwd=cwd, env=env)
            elif keyword == "COPY":
                self._copy(*text.split()[:-1], destination=cwd / inside.split()[-1])
            elif keyword == "WORKDIR":
                (cwd := Path(inside)).mkdir()
            elif keyword == "ENV":
                env |= variables(inside.replace("$PATH", env["PATH"]))
            elif keyword == "ARG":
                env[text] = arguments[text]
        return Environment(root / "opt/octavo", root / "work")

    def _copy(self, *words, destination):
        *options, pattern = words
        origin = self._folder / options[0].removeprefix("--from=") if options else self._context
        if pattern == ".":
            shutil.copytree(origin, destination, dirs_exist_ok=True)
        else:
            [file] = origin.glob(pattern.lstrip("/"))
            destination.mkdir(exist_ok=True)
            shutil.copy(file, destination)


def index_of_torch(folder):
    """A package index in a folder, with whichever build of torch pip would take here."""
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder / "torch"]
    run(*download, "--constraint", ROOT / "constraints.txt", "torch", cwd=ROOT)
    [wheel] = (folder / "torch").iterdir()
    (folder / "torch/index.html").write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    return folder.as_uri()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_two_images_make_a_fleet_and_only_the_workers_has_torch(tmp_path, cluster, tiny):
    builder, index = Builder(tmp_path), index_of_torch(tmp_path / "index")
    core, worker = builder.build("core"), builder.build("worker", TORCH_INDEX_URL=index)
    assert f"Looking in indexes: {index}" in builder.log
    assert (core.heavy_packages(), worker.heavy_packages()) == ([], HEAVY)
    for environment in (core, worker):
        environment.run("-m", "pip", "check")

    address = core.start(cluster, "scheduler").grpc_address
    router = core.start(cluster, "router", scheduler_address=address)
    worker.start(cluster, "worker", tiny.folder, device="cpu", scheduler_address=address)
    cluster.ready()
    assert core.ask(router) == tiny.answer
