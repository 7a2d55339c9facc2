"""When a rank serves, and at which address. Other machines' routes are faked; nothing is sent."""

import socket

import pytest

from gpu_worker.kv_connector.grpc import address
from octavo_core.errors import StartupError
from tests.support.kv_peers import FakeHolder, settings_of, shape_of
from tests.support.services import free_port

HOLDER = FakeHolder(shape_of())
OPEN = {"host": "0.0.0.0", "internal_token": None}
LOCAL, FAR = ("127.0.0.1", "127.0.0.1"), ("192.0.2.1", "192.0.2.9")


@pytest.mark.parametrize(
    ("service", "remedy"),
    [
        (OPEN, "--internal-token"),
        ({"host": "::", "internal_token": ""}, "--internal-token"),
        ({"internal_tls_ca": "ca"}, "--internal-tls-cert"),
        ({"internal_tls_cert": "cert", "internal_tls_key": "key"}, "--internal-tls-ca"),
    ],
)
def test_a_worker_that_is_not_protected_serves_no_one_and_says_why(
    transport, monkeypatch, caplog, service, remedy
):
    monkeypatch.setattr("gpu_worker.kv_connector.grpc.transport.PeerServer", None)
    assert transport(**service).serve(HOLDER) is None
    assert remedy in caplog.text


def test_serving_by_order_waives_the_token_but_not_tls(transport):
    address.check_safe(settings_of({"kv_serve": "on"}, **OPEN))
    with pytest.raises(StartupError, match="--internal-tls-cert"):
        transport(port={"kv_serve": "on"}, internal_tls_ca="ca").serve(HOLDER)
    assert transport(port={"kv_serve": "off"}).serve(HOLDER) is None


def test_ranks_take_the_ports_after_the_first_and_share_none(transport):
    port = free_port()
    assert transport(port={"kv_port": port - 3}, local_rank=3).serve(HOLDER) == f"127.0.0.1:{port}"
    with pytest.raises(StartupError, match="--kv-port"):
        transport(port={"kv_port": port}).serve(HOLDER)
    with pytest.raises(StartupError, match="no port for rank 1"):
        transport(port={"kv_port": 65535}, local_rank=1).serve(HOLDER)


@pytest.mark.parametrize(
    ("host", "routes", "interfaces", "advertised"),
    [
        ("0.0.0.0", [FAR], ["198.51.100.1"], "192.0.2.1"),
        ("::", [("2001:db8::1", "2001:db8::9")], [], "2001:db8::1"),
        ("0.0.0.0", [], ["198.51.100.1"], "198.51.100.1"),
        ("0.0.0.0", [LOCAL], ["198.51.100.1"], "198.51.100.1"),
        ("0.0.0.0", [LOCAL], [], "127.0.0.1"),
        ("192.0.2.7", [FAR], [], "192.0.2.7"),
        ("127.0.0.1", [LOCAL], [], "127.0.0.1"),
        ("127.0.0.1", [("192.0.2.1", "192.0.2.1")], [], "127.0.0.1"),
        ("127.0.0.1", [FAR], [], None),
        ("0.0.0.0", [], [], None),
    ],
)
def test_the_address_given_out_is_one_that_the_fleet_can_reach(
    monkeypatch, host, routes, interfaces, advertised
):
    monkeypatch.setattr(address, "_routes", lambda _: routes)
    monkeypatch.setattr(address, "_interfaces", lambda: interfaces)
    service = {"host": host, "toward": ("scheduler:1",)}
    assert address.advertised_host(settings_of({"kv_advertise_host": "own"}, **service)) == "own"
    if advertised:
        assert address.advertised_host(settings_of(**service)) == advertised
    else:
        with pytest.raises(StartupError, match="machine"):
            address.advertised_host(settings_of(**service))


@pytest.mark.parametrize(("advertised", "warns"), [("192.0.2.1", True), ("localhost", False)])
def test_advertising_what_a_loopback_host_does_not_listen_at_is_warned_of(
    transport, caplog, advertised, warns
):
    assert transport(port={"kv_advertise_host": advertised}).serve(HOLDER).startswith(advertised)
    assert ("widen --host" in caplog.text) == warns


def test_a_route_is_found_without_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert list(address._routes((f"127.0.0.1:{listener.getsockname()[1]}",))) == [LOCAL]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
