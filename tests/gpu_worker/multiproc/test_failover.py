"""A replica on two nodes loses a member mid-stream, with every service a real process."""

import signal
from itertools import chain

import psutil
import pytest

from octavo import Client, SamplingParams
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import random_prompts
from tests.support.replicas import alive, rank_processes
from tests.support.services import PATIENCE, free_port, wait_for

PROMPTS = random_prompts([20] * 4)
TOKENS = 150


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("rank 1", signal.SIGSTOP, "Rank 1 has been silent"),
        pytest.param("rank 1", signal.SIGKILL, "Rank 1 has died", marks=pytest.mark.slow),
        pytest.param("rank 0", signal.SIGSTOP, "Rank 0 has been silent", marks=pytest.mark.slow),
        pytest.param("node 1", signal.SIGKILL, "Node 1 has died", marks=pytest.mark.slow),
        pytest.param("node 0", signal.SIGKILL, "Node 0 has died", marks=pytest.mark.slow),
        pytest.param("node 0", signal.SIGSTOP, "Node 0 has been silent", marks=pytest.mark.slow),
    ],
)
def test_streams_move_and_no_rank_is_left(cluster, tmp_path, victim, number, cause):
    folder, scheduler = write_checkpoint(tmp_path), cluster.scheduler()
    router = cluster.router(scheduler)
    layout = {"device": "cpu", "tensor_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    nodes = [cluster.worker(folder, scheduler, node_rank=node, **layout) for node in (0, 1)]
    cluster.worker(folder, scheduler, device="cpu")
    reference = reference_model(folder)
    expected = [greedy(reference, prompt, TOKENS) for prompt in PROMPTS]
    cluster.ready()
    members = {f"node {i}": psutil.Process(node.process.pid) for i, node in enumerate(nodes)}
    members |= {f"rank {i}": rank_processes(node.process.pid)[i] for i, node in enumerate(nodes)}

    with Client(router.grpc_address) as client:
        wait_for(lambda: client.models()[0].replicas == 2, "both replicas")
        params = SamplingParams(max_tokens=TOKENS, temperature=0)
        streams = [client.generate_stream(prompt, params) for prompt in PROMPTS]
        streams = [chain([next(stream)], stream) for stream in streams]
        members[victim].send_signal(number)
        streams = [list(stream) for stream in streams]

    assert [[t for delta in deltas for t in delta.token_ids] for deltas in streams] == expected
    assert any(deltas[-1].receipt.migrations for deltas in streams)
    for name, node in zip(("node 0", "node 1"), nodes, strict=True):
        if name != victim:
            assert node.wait() == 1
            assert cause in node.log
    if members["node 0"].is_running() and victim == "node 0":
        members["node 0"].kill()  # as its supervisor or a liveness probe would
    wait_for(lambda: not any(map(alive, members.values())), "every member to end")


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, PATIENCE])
def test_sigterm_to_a_later_node_alone_drains_the_replica(cluster, tmp_path, seconds):
    """With time the streams finish, and with none they move, however long node 0 would wait."""
    secret = {"env": {"OCTAVO_INTERNAL_TOKEN": "shared-by-all"}}
    folder, scheduler = write_checkpoint(tmp_path), cluster.scheduler(**secret)
    router = cluster.router(scheduler, replica_timeout=PATIENCE, **secret)
    layout = {"tensor_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    flags = {"device": "cpu", "rank_timeout": 60} | layout | secret
    first = cluster.worker(folder, scheduler, drain_timeout=PATIENCE, **flags)
    second = cluster.worker(folder, scheduler, node_rank=1, drain_timeout=seconds, **flags)
    reference = reference_model(folder)
    expected = [greedy(reference, prompt, TOKENS) for prompt in PROMPTS]
    cluster.ready()
    ranks = [rank_processes(node.process.pid)[i] for i, node in enumerate((first, second))]

    with Client(router.grpc_address) as client:
        params = SamplingParams(max_tokens=TOKENS, temperature=0)
        streams = [client.generate_stream(prompt, params) for prompt in PROMPTS]
        streams = [chain([next(stream)], stream) for stream in streams]
        ranks[1].suspend()  # so that the streams cannot end before the drain begins
        second.signal(signal.SIGTERM)
        wait_for(lambda: "another node of the replica is leaving" in first.log, "the drain")
        if seconds:
            assert not first.healthy()
            assert not second.healthy()
            ranks[1].resume()
        else:
            cluster.worker(folder, scheduler, device="cpu", **secret)
        streams = [list(stream) for stream in streams]

    assert [[t for delta in deltas for t in delta.token_ids] for deltas in streams] == expected
    assert any(deltas[-1].receipt.migrations for deltas in streams) == (not seconds)
    assert (first.wait(), second.wait()) == (0, 0)
    reason = "it has drained" if seconds else "its time to drain is up"
    wait_for(lambda: reason in scheduler.log, "the scheduler to log the departure")
    assert "has not drained" not in second.log
    assert "shared-by-all" not in cluster.logs()
    wait_for(lambda: not any(map(alive, ranks)), "every rank to end")
