"""Octavo as a user installs it: into a new environment, far from the checkout."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import httpx2
import pytest

from tests.deploy.tiny import NEW_TOKENS, PROMPT
from tests.install.environments import HEAVY, Environment, copy_checkout, run
from tests.install.requirements import declared, oldest, pinned
from tests.support.services import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *arguments, cwd=source)
    return f"git+file://localhost{source}"  # older pips refuse a URL with no host


@pytest.fixture(scope="module")
def light(wheel, tmp_path_factory):
    environment = Environment.create(tmp_path_factory.mktemp("light"))
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def full(request, tmp_path_factory):
    origin = request.getfixturevalue(request.param)
    environment = Environment.create(tmp_path_factory.mktemp("full"))
    url = origin.as_uri() if request.param == "wheel" else origin
    environment.install(f"octavo[worker] @ {url}")
    return environment


@pytest.fixture(scope="module")
def outdated(wheel, tmp_path_factory):
    """Each direct dependency at the oldest version allowed, and theirs as pip chooses.

    But torch, whose oldest build is a download of several GB, and Triton, whose version torch
    dictates, are the tested ones.
    """
    wanted = {name: oldest(requirement) for name, requirement in declared().items()}
    wanted |= {name: pinned()[name] for name in ("torch", "triton")}
    environment = Environment.create(tmp_path_factory.mktemp("outdated"))
    pins = environment.folder / "oldest.txt"
    pins.write_text("".join(f"{name}=={version}\n" for name, version in wanted.items()))
    environment.install(f"octavo[worker,plot] @ {wheel.as_uri()}", constraints=pins)
    installed = environment.versions()
    assert all(installed[name] == wanted[name] for name in wanted.keys() - {"torch", "triton"})
    return environment


def stream_over_http(server, route, **body):
    body |= {"max_tokens": NEW_TOKENS, "temperature": 0, "stream": True}
    url = f"{server.http_url}/v1/{route}"
    with httpx2.stream("POST", url, json=body, timeout=PATIENCE, trust_env=False) as reply:
        *events, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    assert last == "[DONE]"
    return [json.loads(event)["choices"][0] for event in events]


def crowd(folder):
    """Give the user files that are named like ours, and that must never be imported."""
    (folder / "protos").mkdir()
    for name in ("router.py", "protos/__init__.py", "protos/inference_pb2.py"):
        (folder / name).write_text(f'raise SystemExit("the user\'s own {name} was imported")\n')


def test_the_wheel_holds_every_file_of_our_packages_and_nothing_else(wheel, source):
    packages = {path.parent.name for path in source.glob("*/__init__.py")}
    files = {
        path.relative_to(source).as_posix()
        for package in packages
        for path in (source / package).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
    assert not packages & {"protos", "tests", "scripts"}


def test_the_sdist_builds_the_same_wheel(wheel, source, tmp_path):
    builder = Environment.create(tmp_path)
    builder.install("build")
    builder.run("-m", "build", "--outdir", ".", source)  # the sdist, and a wheel from that
    assert (builder.folder / wheel.name).read_bytes() == wheel.read_bytes()


def test_without_the_extra_the_client_router_and_scheduler_run(light, cluster, tiny):
    assert light.heavy_packages() == []
    scheduler = light.start(cluster, "scheduler", redis_url=(redis := cluster.redis().url))
    address = scheduler.grpc_address
    router = light.start(cluster, "router", scheduler_address=address, redis_url=redis)
    cluster.worker(tiny.folder, scheduler, device="cpu")
    cluster.ready()
    assert light.ask(router) == tiny.answer


@pytest.mark.parametrize("command", ["serve", "worker", "LLM"])
def test_without_the_extra_running_a_model_says_what_to_install(light, tiny, command):
    words = [light.octavo, command, tiny.folder]
    if command == "LLM":
        words = [light.python, "generate.py", "llm", tiny.folder, "{}"]
    env = os.environ | {"PYTHONPATH": ""}
    ran = subprocess.run(words, cwd=light.folder, env=env, capture_output=True, text=True)
    lines = ran.stderr.splitlines()
    assert ran.returncode == 1
    assert 'pip install ".[worker]"' in lines[-1]
    assert len(lines) == 1 or command == "LLM"


def test_serve_and_llm_work_beside_a_users_own_router_and_protos(full, cluster, tiny):
    assert full.heavy_packages() == HEAVY
    home = full.run("-c", "import octavo, sys; print(octavo.__file__.startswith(sys.prefix))")
    assert home == "True\n"
    crowd(full.folder)

    server = full.start(cluster, "serve", tiny.folder, device="cpu").ready()
    assert full.ask(server) == tiny.answer
    server.signal(signal.SIGTERM)
    assert server.wait() == 0

    assert full.ask_offline(tiny.folder) == tiny.answer
    # Ranks are further processes, each with an import path of its own.
    assert full.ask_offline(tiny.folder, tensor_parallel_size=2) == tiny.answer


def test_the_oldest_allowed_dependencies_stream_a_reply(outdated, cluster, tiny):
    flags = {"device": "cpu", "redis_url": cluster.redis().url, "served_model_name": "tiny"}
    server = outdated.start(cluster, "serve", tiny.folder, tensor_parallel_size=2, **flags).ready()
    assert json.loads(outdated.run("generate.py", "stream", server.grpc_address)) == tiny.answer

    chunks = stream_over_http(server, "completions", model="tiny", prompt=PROMPT, ignore_eos=True)
    assert "".join(chunk["text"] for chunk in chunks) == tiny.text

    chat = {"model": "tiny", "messages": [{"role": "user", "content": PROMPT}]}
    chunks = stream_over_http(
        server, "chat/completions", structured_outputs={"regex": "z+"}, **chat
    )
    assert set("".join(chunk["delta"].get("content") or "" for chunk in chunks)) == {"z"}

    for route in ("metrics", "openapi.json"):
        httpx2.get(f"{server.http_url}/{route}", trust_env=False).raise_for_status()
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert "Traceback" not in server.log
    assert "Redis is reachable" in server.log
    assert "Redis failed" not in server.log
