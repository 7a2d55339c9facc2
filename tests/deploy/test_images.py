"""The Dockerfile. Its own commands build each image's Python environment, in a folder."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.deploy.chart import container, pods, render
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


def make(folder, *arguments):
    """The result, and the calls to a fake `docker` that only prints its arguments."""
    docker = folder / "docker"
    docker.write_text('#!/bin/sh\necho "called $*"\n')
    docker.chmod(0o755)
    command = ["make", "--silent", f"DOCKER={docker}", *arguments]
    env = {"PATH": os.defpath}  # without the variables of a make that runs these tests
    ran = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    return ran, [line.split() for line in re.findall("^called (.*)", ran.stdout, re.MULTILINE)]


@pytest.mark.parametrize(
    "given", [{"registry": "a.example/b/"}, {"registry": "a:5000", "tag": "7"}]
)
def test_make_push_builds_and_pushes_the_images_that_the_chart_pulls(tmp_path, given):
    ran, calls = make(tmp_path, "push", *(f"{key.upper()}={text}" for key, text in given.items()))
    option, values = ran.stdout.split()[-2:]
    found = pods(render("octavo", option, values))
    assert found == pods(render(image=given | {"pullPolicy": "Never"}))
    pulled = {"core": container(found["router"]), "worker": container(found["worker"])}
    build = ["build", "--file", "deploy/Dockerfile", "--target"]
    assert calls == [
        *([*build, target, "--tag", each["image"], "."] for target, each in pulled.items()),
        *(["push", each["image"]] for each in pulled.values()),
    ]


def test_without_a_registry_images_are_built_but_not_pushed(tmp_path):
    _, calls = make(tmp_path, "images")
    wanted = [container(pods(render())[name])["image"] for name in ("router", "worker")]
    assert [call[call.index("--tag") + 1] for call in calls] == wanted
    ran, calls = make(tmp_path, "push")
    assert (ran.returncode, calls) == (2, [])
    assert "make push REGISTRY=" in ran.stderr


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
    unused = ["triton"] if any(tmp_path.glob("index/torch/*+cpu-*.whl")) else []
    assert core.heavy_packages() == []
    assert worker.heavy_packages() == [name for name in HEAVY if name not in unused]
    for environment in (core, worker):
        environment.run("-m", "pip", "check")

    address = core.start(cluster, "scheduler").grpc_address
    router = core.start(cluster, "router", scheduler_address=address)
    worker.start(cluster, "worker", tiny.folder, device="cpu", scheduler_address=address)
    cluster.ready()
    assert core.ask(router) == tiny.answer
