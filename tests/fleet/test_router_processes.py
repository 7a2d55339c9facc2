"""--api-server-count: several real router processes behind one pair of ports."""

import signal
import socket
from collections import Counter
from contextlib import ExitStack
from unittest.mock import Mock

import httpx2
import pytest

from octavo import Client, SamplingParams
from octavo.supervisor.layout import lay_out_router
from octavo.supervisor.supervisor import Supervisor
from octavo_core.errors import StartupError, Unavailable
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import DialSettings, RegistrySettings, ServiceSettings
from tests.fleet.router_processes import CONNECTIONS, by_process
from tests.support.dummy_model import DUMMY, write_dummy_model
from tests.support.scraping import get
from tests.support.services import Cluster, children, free_port, gone, wait_for

SHORT = SamplingParams(max_tokens=3, ignore_eos=True)
LONG = SamplingParams(max_tokens=150, ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def fleet():
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, b"", replicas=1, step_seconds=0.01)
        yield cluster, scheduler


def start_router(fleet, **options):
    cluster, scheduler = fleet
    router = cluster.router(scheduler, api_server_count=2, **options).ready()
    wait_for(lambda: by_process(router, "octavo:replicas") == {"0": 1, "1": 1})
    return router


@pytest.fixture(scope="module")
def router(fleet):
    return start_router(fleet, max_open_requests=CONNECTIONS)


def call_over_grpc(router):
    with Client(router.grpc_address) as client:
        assert len(client.generate([1, 2], SHORT).outputs[0].token_ids) == 3


def call_over_http(router, **more):
    body = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True} | more
    return httpx2.post(f"{router.http_url}/v1/completions", json=body, timeout=60, verify=False)


def open_streams(router, stack, params=LONG):
    """Each with its first message read, and some in either process."""
    clients = [stack.enter_context(Client(router.grpc_address)) for _ in range(CONNECTIONS)]
    streams = [client.generate_stream([1, 2], params) for client in clients]
    return [(next(stream), stream) for stream in streams]


def rest_of(first, stream):
    return [token for delta in (first, *stream) for token in delta.token_ids]


@pytest.mark.parametrize("call", [call_over_grpc, call_over_http])
def test_every_process_takes_calls_and_any_reports_them_all(router, call):
    before = by_process(router, "octavo:generation_tokens_total")
    for _ in range(CONNECTIONS):
        call(router)
    sent = by_process(router, "octavo:generation_tokens_total")
    assert set(sent - before) == {"0", "1"}
    assert (sent - before).total() == 3 * CONNECTIONS
    for _ in range(4):
        history = get(router, "/dashboard/state").json()["history"]
        assert sum(second["tokens"] for second in history) == sent.total()
        assert len({second["time"] for second in history}) == len(history)


def test_doctor_counts_the_refusals_of_every_process(router):
    with ExitStack() as stack:
        held = open_streams(router, stack, SamplingParams(max_tokens=8000, ignore_eos=True))
        for _ in held:
            assert call_over_http(router, n=CONNECTIONS, temperature=1).status_code == 429
    [finding] = [f for f in get(router, "/doctor").json()["findings"] if f["code"] == "refusals"]
    assert f"refused {CONNECTIONS} calls" in finding["evidence"]


def test_second_server_cannot_join_the_ports(router):
    for flag, port in (("port", router.port), ("grpc_port", router.grpc_port)):
        service = ServiceSettings(**{"port": 0, "grpc_port": 0, flag: port})
        with pytest.raises(StartupError, match=f"Port {port} is in use"):
            lay_out_router(
                RouterSettings(api_server_count=2), DialSettings(), RegistrySettings(), service
            )


def test_ports_are_taken_before_any_process_listens(monkeypatch):
    monkeypatch.setattr("octavo.supervisor.supervisor.Child", lambda *_: Mock())
    service = ServiceSettings(port=free_port(), grpc_port=free_port())
    settings = RouterSettings(api_server_count=2), DialSettings(), RegistrySettings(), service
    with Supervisor(lay_out_router(*settings), service):
        with pytest.raises(StartupError, match="is in use"):
            lay_out_router(*settings)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", service.port))


def test_death_of_a_process_costs_only_its_streams_and_sigterm_drains_all(router):
    victim, survivor = children(router)
    with ExitStack() as stack:
        streams = open_streams(router, stack)
        victim.kill()
        outcomes = Counter()
        for stream in streams:
            try:
                outcomes[len(rest_of(*stream))] += 1
            except Unavailable:
                outcomes["lost"] += 1
    assert set(outcomes) == {150, "lost"}

    def is_back():
        # Never from a process that has yet to find the replica.
        assert get(router, "/health").is_success
        return by_process(router, "octavo:source_up") == {"0": 1, "1": 1}

    wait_for(is_back)
    assert "The router was killed" in router.log
    assert survivor in (processes := children(router))

    with ExitStack() as stack:
        streams = open_streams(router, stack)
        router.signal(signal.SIGTERM)
        wait_for(lambda: router.log.count("Draining") == 2)
        assert not router.healthy()
        assert {len(rest_of(*stream)) for stream in streams} == {150}
    assert router.wait() == 0
    assert all(map(gone, processes))
    assert "Traceback" not in router.log


@pytest.mark.slow
def test_frozen_process_is_named_by_the_doctor_and_replaced(fleet):
    router = start_router(fleet, heartbeat_timeout=2)
    with httpx2.Client(base_url=router.http_url, timeout=60) as http:
        port = http.get("/health").extensions["network_stream"].get_extra_info("client_addr")[1]
        [frozen] = [
            each
            for each in children(router)
            if all(not c.raddr or c.raddr.port != port for c in each.net_connections())
        ]
        frozen.suspend()
        assert "router_process" in [f["code"] for f in http.get("/doctor").json()["findings"]]
    wait_for(lambda: gone(frozen))
    wait_for(lambda: by_process(router, "octavo:source_up") == {"0": 1, "1": 1})
    assert "has not answered for 12 s" in router.log


@pytest.mark.slow
def test_processes_start_without_a_replica_and_do_not_outlive_their_supervisor(cluster):
    router = cluster.router(f"127.0.0.1:{free_port()}", api_server_count=2)
    wait_for(lambda: router.log.count("Listening") == 2)
    assert get(router, "/health/live").is_success and not router.healthy()
    processes = children(router)
    router.kill()
    wait_for(lambda: all(map(gone, processes)))


@pytest.mark.slow
def test_process_that_cannot_start_ends_the_router_with_its_reason(cluster):
    router = cluster.router([], api_server_count=2, ssl_certfile="absent", ssl_keyfile="absent")
    assert router.wait() == 1
    assert "Error: Cannot read --ssl-certfile" in router.log and "Traceback" not in router.log


@pytest.mark.slow
def test_serve_is_ready_when_every_process_is(cluster, tmp_path):
    server = cluster.serve(write_dummy_model(tmp_path), api_server_count=3, **DUMMY)
    wait_for(lambda: "Octavo is serving" in server.ready().log)
    assert by_process(server, "octavo:replicas") == {"0": 1, "1": 1, "2": 1}
    assert 'octavo:source_up{source="worker-0"} 1.0' in get(server, "/metrics").text
    call_over_grpc(server)
    processes = children(server)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert len(processes) == 5 and all(map(gone, processes))
