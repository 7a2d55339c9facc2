"""Programs and command lines of release 0.1.0 give today what they give with the release itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_engine import MODEL
from tests.support.programs import ROOT
from tests.support.release import unpack_release
from tests.support.services import PATIENCE, Cluster

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
KEY = "a-key"
# Of these, only the type is the same from run to run.
VARYING = {"id", "created", "system_fingerprint", "replica", "route_reason", "cached_tokens"}
VARYING |= {"queue_seconds", "prefill_seconds", "decode_seconds"}


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    unpack_release(folder := tmp_path_factory.mktemp("release"))
    return {"release": folder, "today": ROOT}


@pytest.fixture(scope="module")
def servers(trees):
    flags = {"device": "cpu", "max_model_len": 512, "num_gpu_blocks_override": 128, "api_key": KEY}
    with Cluster() as cluster:
        started = {
            name: cluster.serve(MODEL, cwd=tree, env={"PYTHONPATH": str(tree)}, **flags)
            for name, tree in trees.items()
        }
        cluster.ready()
        yield started


def python(tree, *arguments, **options):
    env = os.environ | {"PYTHONPATH": str(tree), "OCTAVO_API_KEY": KEY}
    command = [sys.executable, "-P", *map(str, arguments)]
    ran = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=2 * PATIENCE, **options
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def seen_by(tree, *arguments):
    printed = json.loads(python(tree, PROGRAMS / "client.py", *arguments).splitlines()[-1])
    assert Path(printed["package"]).is_relative_to(tree)
    return printed["seen"]


def losses(before, now, path=""):
    """Where `now` does not have what `before` has. An object may have gained keys."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key, value in before.items():
            if key not in now:
                yield f"{path}.{key} is gone"
            elif key not in VARYING or type(value) is not type(now[key]):
                yield from losses(value, now[key], f"{path}.{key}")
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from losses(*pair, f"{path}[{index}]")
    elif now != (pytest.approx(before, abs=1e-3) if isinstance(before, float) else before):
        yield f"{path} was {before!r} and is {now!r}"


def assert_kept(before, now):
    assert not (lost := list(losses(before, now))), "\n".join(lost[:40])


@pytest.mark.parametrize(
    ("package", "server"), [("release", "today"), ("today", "today"), ("today", "release")]
)
def test_a_grpc_client_sees_the_same_with_either_package_and_server(
    trees, servers, package, server
):
    before = seen_by(trees["release"], "grpc", servers["release"].grpc_address)
    assert "Paris" in before["stream"][0] and before["no key"] == ["Unauthenticated", None]
    assert_kept(before, seen_by(trees[package], "grpc", servers[server].grpc_address))


def test_an_http_client_gets_every_field_that_it_got(trees, servers):
    assert_kept(*(seen_by(trees["release"], "http", each.http_url) for each in servers.values()))


@pytest.mark.parametrize("package", ["release", "today"])
def test_commands_that_call_a_server_work_with_todays(trees, servers, package, tmp_path):
    def octavo(line, tree=trees[package], **options):
        return python(tree, "-m", "octavo", *line.split(), cwd=tmp_path, **options)

    address, url = servers["today"].grpc_address, servers["today"].http_url
    chat = "chat {} --temperature 0 --max-tokens 6 --system-prompt Brief."
    before = octavo(chat.format(servers["release"].grpc_address), trees["release"], input="Hi\n")
    assert octavo(chat.format(address), input="Hi\n") == before
    for name, target in {"grpc": address, "http": url}.items():
        workload = "--num-requests 2 --input-len 8 --output-len 4 --concurrency 1,2"
        octavo(f"bench serve --url {target} {workload} --output-json {name}.json")
        levels = json.loads((tmp_path / f"{name}.json").read_text())["levels"]
        assert [(each["requests"], each["failed"]) for each in levels] == [(2, 0)] * 2
    octavo("bench plot grpc.json http.json -o both.svg", ROOT)
    assert "ms to the first token" in (tmp_path / "both.svg").read_text()
    assert octavo(f"doctor {url}") and "findings" in json.loads(octavo(f"doctor {url} --json"))
    octavo(f"trace {url} -o trace.json --seconds 600")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    requests = Path(__file__).with_name("files") / "requests.jsonl"
    octavo(f"run-batch -i {requests} -o out.jsonl --url {url} --concurrency 2")
    results = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert [bool(each["error"]) for each in results] == [False, True, True, False, False, False]


def test_a_program_on_llm_gets_the_same_results(trees):
    assert_kept(*(seen_by(tree, "llm", MODEL) for tree in trees.values()))


def test_every_flag_and_variable_in_every_spelling_sets_what_it_set(trees):
    program = PROGRAMS / "command_lines.py"
    lines = python(trees["release"], program, "list")
    read = (json.loads(python(tree, program, "read", input=lines)) for tree in trees.values())
    worked = [each for each in zip(json.loads(lines), *read, strict=True) if type(each[1]) is dict]
    assert len(worked) > 7000
    for line, before, now in worked:
        if before.get("plan_window") == 2 and "plan" not in str(line).lower():
            before["plan_window"] = None  # it now follows the round trip; see docs/upgrading.md
        assert isinstance(now, dict) and {name: now[name] for name in before} == before, line
