"""Starting and ending a replica's processes, on one node and on two."""

import logging
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from threading import Event, Thread

import pytest
import torch
import torch.distributed as dist

from gpu_worker.multiproc.launch import follow
from gpu_worker.multiproc.node import ReplicaBroken
from gpu_worker.multiproc.rendezvous import _agree_on_device
from octavo import Client, SamplingParams
from octavo_core.errors import StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings
from tests.support.certificates import write_certificate
from tests.support.checkpoints import edit_weights, greedy, reference_model, write_checkpoint
from tests.support.driving import Driver
from tests.support.replicas import WORKER, alive, rank_processes, start
from tests.support.services import PATIENCE, free_port, wait_for

TOKEN = "known-to-both-nodes"
PROMPT = [5, 80, 17, 3, 99]
SCRIPT = """
import sys
sys.path.pop(0)  # the script itself must find the real modules; its ranks must do so unaided
from octavo import LLM, SamplingParams

print("started", flush=True)
llm = LLM(sys.argv[1], pipeline_parallel_size=2, device="cpu", rank_timeout=60)
[result] = llm.generate([{prompt}], SamplingParams(max_tokens=6, temperature=0), use_tqdm=False)
print(result.outputs[0].token_ids, flush=True)
input()
"""
# Runs in each rank. A call through PyDLL keeps the GIL, as the loading of a library does.
SLOW_RANKS = """
import ctypes, pathlib, time
from gpu_worker.multiproc.rank_loop import RankLoop
from gpu_worker.startup import builder

load, launch = builder.load_runner, RankLoop._launch
builder.load_runner = lambda *arguments: (ctypes.PyDLL(None).sleep(4), load(*arguments))[1]
RankLoop._launch = lambda *arguments: (time.sleep(4), launch(*arguments))
pathlib.Path(__file__).with_name("slowed").touch()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_rank_is_left():
    yield
    wait_for(lambda: not rank_processes(), "every rank to end")


def in_thread(function, *args, **options):
    output = Future()

    def run():
        try:
            output.set_result(function(*args, **options))
        except BaseException as error:
            output.set_exception(error)

    Thread(target=run, daemon=True).start()
    return output


def second_node(folder, port, ready=lambda: None, token=None, tls=None, **worker):
    parallel = ParallelSettings(
        pipeline_parallel_size=2, nnodes=2, node_rank=1, master_port=port, rank_timeout=60
    )
    service = ServiceSettings(internal_token=token, **tls or {})
    return in_thread(
        follow, str(folder), WorkerSettings(**WORKER | worker), parallel, service, ready, Future()
    )


def first_node(folder, port):
    return start(folder, stages=2, parallel={"nnodes": 2, "master_port": port})


def test_a_script_needs_no_main_guard_and_its_ranks_die_with_it(folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(prompt=PROMPT))
    for shadow in ("torch.py", "gpu_worker.py"):
        (tmp_path / shadow).write_text("raise SystemExit('imported from the working directory')")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py", folder], cwd=tmp_path, **pipes) as script:
        try:
            assert script.stdout.readline() == "started\n"
            assert script.stdout.readline() == f"{greedy(reference_model(folder), PROMPT, 6)}\n"
            ranks = rank_processes(script.pid)
            assert len(ranks) == 2
        finally:
            script.kill()
    wait_for(lambda: not any(map(alive, ranks.values())), "the orphans to end")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["its last line", "Ctrl-C", "Ctrl-Z"])
def test_a_script_that_never_closes_its_llm_exits_and_leaves_no_rank(folder, ending):
    code = SCRIPT.format(prompt=PROMPT).replace("rank_timeout=60", "rank_timeout=3")
    code += f"llm.generate([{PROMPT}], use_tqdm=False)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as script:
        try:
            assert script.stdout.readline() == "started\n"
            assert script.stdout.readline()
            ranks = rank_processes(script.pid)
            if ending == "Ctrl-C":
                script.send_signal(signal.SIGINT)
            else:
                if ending == "Ctrl-Z":
                    script.send_signal(signal.SIGSTOP)
                    time.sleep(5)
                    script.send_signal(signal.SIGCONT)
                print(file=script.stdin, flush=True)
            assert script.wait(PATIENCE) == (-signal.SIGINT if ending == "Ctrl-C" else 0)
        finally:
            script.kill()
    assert len(ranks) == 2
    assert not any(map(alive, ranks.values()))


@pytest.mark.slow
def test_a_slow_load_and_a_long_step_are_not_taken_for_a_freeze(folder, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_RANKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with closing(start(folder, tensor=2, parallel={"rank_timeout": 2})) as engine:
        assert (tmp_path / "slowed").exists()
        tokens = Driver(engine).tokens([PROMPT], Sampling(max_tokens=1))
    assert tokens == [greedy(reference_model(folder), PROMPT, 1)]


def test_a_certificate_without_an_authority_is_named(folder, monkeypatch):
    monkeypatch.setenv("OCTAVO_INTERNAL_TLS_CERT", "tls.crt")
    with pytest.raises(StartupError, match="needs --internal-tls-ca"):
        first_node(folder, free_port())


def test_one_ranks_refusal_is_the_replicas_one_sentence(tmp_path):
    edit_weights(write_checkpoint(tmp_path), drop=["lm_head.weight"])
    with pytest.raises(StartupError, match=r"^The checkpoint lacks lm_head\.weight"):
        start(tmp_path, stages=2)


def test_a_rank_that_dies_as_it_starts_is_named(folder):
    starting = in_thread(start, folder, tensor=2)
    wait_for(lambda: rank_processes().get(1)).kill()
    with pytest.raises(StartupError, match="Rank 1 has died"):
        starting.result(PATIENCE)


def test_a_taken_port_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"port {port} .*--master-port"):
            first_node(folder, port)


@pytest.mark.parametrize("difference", ["--max-num-seqs", "the model's fingerprint"])
def test_nodes_that_disagree_both_say_on_what(folder, tmp_path, difference):
    port = free_port()
    if difference == "--max-num-seqs":
        second = second_node(folder, port, max_num_seqs=3)
    else:
        second = second_node(write_checkpoint(tmp_path, seed=1), port)
    with pytest.raises(StartupError, match=f"must agree on {difference}"):
        first_node(folder, port)
    with pytest.raises(StartupError, match=f"must agree on {difference}"):
        second.result(PATIENCE)


def test_a_rank_without_the_gpu_that_rank_0_has_is_refused():
    store = dist.HashStore()
    _agree_on_device(store, 0, torch.device("cuda", 0))
    _agree_on_device(store, 1, torch.device("cuda", 1))
    with pytest.raises(StartupError, match="Rank 2 computes on cpu but rank 0 on cuda"):
        _agree_on_device(store, 2, torch.device("cpu"))


@pytest.mark.parametrize("encrypted", [pytest.param(False, marks=pytest.mark.slow), True])
def test_two_nodes_form_one_replica_that_only_node_0_closes(
    folder, tmp_path, monkeypatch, caplog, encrypted
):
    cert, key = write_certificate(tmp_path)
    tls = {"internal_tls_ca": cert}  # alone, it is only for dialling schedulers
    if encrypted:
        tls |= {"internal_tls_cert": cert, "internal_tls_key": key}
    for name, value in (tls | {"internal_token": TOKEN}).items():
        monkeypatch.setenv(f"OCTAVO_{name.upper()}", value)  # as `LLM` gets them
    caplog.set_level(logging.DEBUG, "gpu_worker")
    port, ready = free_port(), Event()
    first = in_thread(first_node, folder, port)
    wait_for(rank_processes)
    with socket.create_connection(("127.0.0.1", port)) as probe:  # as a health check might
        probe.sendall(b"GET / HTTP/1.1\r\n\r\n")
        # With the token, this node's other flag would end the start.
        with pytest.raises(StartupError, match="has refused this node's token"):
            second_node(folder, port, token="another", tls=tls, max_num_seqs=3).result(PATIENCE)
        second = second_node(folder, port, ready.set, TOKEN, tls)
        engine = first.result(PATIENCE)
    with closing(engine):
        assert ready.wait(PATIENCE)
        for rank in rank_processes().values():
            assert TOKEN not in " ".join(rank.cmdline())
            rank.terminate()  # as systemd does when it asks the worker to drain
        tokens = Driver(engine).tokens([PROMPT], Sampling(max_tokens=8))
        assert tokens == [greedy(reference_model(folder), PROMPT, 8)]
        assert not second.done()
    assert second.result(PATIENCE) is None
    assert "Refused a caller at 127.0.0.1" in caplog.text
    assert TOKEN not in caplog.text


def test_serve_does_not_make_up_a_token_that_other_nodes_would_need(cluster, folder):
    server = cluster.serve(folder, tensor_parallel_size=2, nnodes=2, master_port=free_port())
    assert server.wait() == 1
    assert "give every node the same --internal-token" in server.log
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_data_parallel_replicas_each_have_ranks_of_their_own(cluster, folder):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2, "rank_timeout": 60}
    server = cluster.serve(folder, device="cpu", routing_policy="round-robin", **layout).ready()
    with Client(server.grpc_address) as client:
        wait_for(lambda: client.models()[0].replicas == 2, "both replicas")
        params = SamplingParams(max_tokens=8, temperature=0)
        streams = [list(client.generate_stream(PROMPT, params)) for _ in range(2)]
    expected = greedy(reference_model(folder), PROMPT, 8)
    assert [[t for delta in deltas for t in delta.token_ids] for deltas in streams] == [
        expected
    ] * 2
    assert len({deltas[-1].receipt.replica for deltas in streams}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_rank_that_freezes_while_idle_is_found(folder, frozen):
    with closing(start(folder, tensor=2, parallel={"rank_timeout": 2})) as engine:
        rank_processes()[frozen].send_signal(signal.SIGSTOP)
        with pytest.raises(ReplicaBroken, match=f"Rank {frozen} has been silent"):
            wait_for(engine.check)
