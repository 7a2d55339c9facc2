"""`octavo serve` as a supervisor: it starts, restarts and stops its children, or says why not."""

import os
import re
import signal
import socket
from functools import partial

import psutil
import pytest

from octavo import Client, SamplingParams
from tests.support.dummy_model import DUMMY, write_dummy_model
from tests.support.services import PATIENCE, Cluster, children, gone, wait_for

SEEDED = SamplingParams(seed=1, max_tokens=600, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A bare config.json, beside files that would shadow our packages if they were importable."""
    path = write_dummy_model(tmp_path_factory.mktemp("model"))
    for name in ("router", "octavo_core", "gpu_worker"):
        (path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    return path


def stream_through(server, disturb):
    """The tokens and receipt of a seeded stream that is disturbed after its first message."""
    with Client(server.grpc_address) as client:
        stream = client.generate_stream([1, 2, 3], SEEDED)
        deltas = [next(stream)]
        disturb()
        deltas += stream
    return [token for delta in deltas for token in delta.token_ids], deltas[-1].receipt


def test_crashed_children_are_restarted_and_sigterm_lets_the_stream_finish(cluster, folder):
    server = cluster.serve(".", cwd=folder, **DUMMY).ready()
    wait_for(lambda: "Octavo is serving" in server.log)
    assert f"The dashboard is at {server.http_url}/dashboard" in server.log
    undisturbed, _ = stream_through(server, lambda: None)
    for command in ("worker", "scheduler"):
        tokens, receipt = stream_through(server, children(server, command)[0].kill)
        assert (tokens, receipt.migrations) == (undisturbed, 1)
        assert f"The {command} was killed" in server.log

    (router,) = children(server, "router")
    router.kill()
    wait_for(lambda: gone(router) and server.healthy())

    last = children(server)
    tokens, receipt = stream_through(server, lambda: server.signal(signal.SIGTERM))
    assert (tokens, receipt.migrations) == (undisturbed, 0)
    assert server.wait() == 0
    assert all(map(gone, last))
    assert "Traceback" not in server.log


# Makes a worker hang, once, in the step after a file appears. `PyDLL` keeps the interpreter's lock.
HANG_IN_A_STEP = """
import ctypes, pathlib, sys
if sys.orig_argv[-1] == "worker":
    from gpu_worker.service.step_loop import StepLoop

    def report_finished(loop, report=StepLoop._report_finished):
        for library in ("CDLL", "PyDLL"):
            if loop._running and (order := pathlib.Path(__file__).with_name(library)).exists():
                order.unlink()
                getattr(ctypes, library)(None).sleep(3600)
        report(loop)

    StepLoop._report_finished = report_finished
"""


@pytest.mark.slow
def test_hung_children_are_restarted_and_the_stream_finishes(cluster, folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG_IN_A_STEP)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    limits = {"heartbeat_timeout": 2, "step_timeout": 10, "replica_timeout": PATIENCE}
    server = cluster.serve(folder, env={"PYTHONPATH": path}, **limits, **DUMMY)
    wait_for(lambda: "Octavo is serving" in server.ready().log)
    undisturbed, _ = stream_through(server, lambda: None)
    for command, hang in [
        ("worker", psutil.Process.suspend),
        ("scheduler", psutil.Process.suspend),
        ("worker", lambda _: (tmp_path / "CDLL").touch()),
        ("worker", lambda _: (tmp_path / "PyDLL").touch()),
    ]:
        (victim,) = children(server, command)
        tokens, receipt = stream_through(server, partial(hang, victim))
        assert (tokens, gone(victim)) == (undisturbed, True) and receipt.migrations
    (router,) = children(server, "router")
    router.suspend()
    wait_for(lambda: gone(router) and server.healthy())
    killed = re.findall(r"The (\w+) has not answered for \d+ s, and was killed", server.log)
    assert killed == ["worker", "scheduler", "worker", "router"]
    assert "A step has taken over 10 seconds" in server.log


@pytest.mark.slow
def test_a_child_that_is_stopped_as_it_starts_is_restarted(cluster, folder):
    server = cluster.serve(folder, heartbeat_timeout=2, **DUMMY)
    wait_for(lambda: children(server, "worker"))[0].suspend()
    assert "The worker has not answered" in server.ready().log


def test_data_parallel_replicas_share_the_load_and_ctrl_c_leaves_no_process(cluster, folder):
    server = cluster.serve(folder, data_parallel_size=2, routing_policy="round-robin", **DUMMY)
    wait_for(lambda: "Octavo is serving" in server.ready().log)
    with Client(server.grpc_address) as client:
        wait_for(lambda: client.models()[0].replicas == 2)
        params = SamplingParams(seed=1, max_tokens=5)
        first, second = (client.generate([1, 2, 3], params).outputs[0] for _ in range(2))
    assert first.receipt.replica != second.receipt.replica
    assert first.token_ids == second.token_ids
    started = children(server)
    server.signal(signal.SIGINT)
    assert server.wait() == 130
    assert len(started) == 4 and all(map(gone, started))
    assert "Traceback" not in server.log


def test_children_do_not_outlive_a_supervisor_that_is_killed(cluster, folder):
    server = cluster.serve(folder, **DUMMY)
    wait_for(lambda: len(children(server)) == 3)
    started = children(server)
    server.kill()
    wait_for(lambda: all(map(gone, started)))


def last_words(model, **options):
    with Cluster() as cluster:
        server = cluster.serve(model, **options)
        assert server.wait() == 1
        assert "Traceback" not in server.log
        (sentence,) = (line for line in server.log.splitlines() if line.startswith("Error: "))
        return sentence


@pytest.mark.parametrize("flag", ["port", "grpc_port"])
def test_a_taken_port_is_one_sentence(folder, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        sentence = last_words(folder, **{flag: port})
    spelt = flag.replace("_", "-")
    assert sentence == f"Error: Port {port} is in use; choose another with --{spelt}."


def test_a_model_that_cannot_load_is_one_sentence(tmp_path):
    assert str(tmp_path / "absent") in last_words(tmp_path / "absent")


def test_a_flag_out_of_bounds_is_one_sentence(folder):
    sentence = last_words(folder, gpu_memory_utilization="nan")
    assert sentence == "Error: --gpu-memory-utilization must be above 0, not nan."
