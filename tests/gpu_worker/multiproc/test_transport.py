"""Who gets through the master port, and what a caller tells whoever listens there."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from socketserver import ThreadingTCPServer
from threading import Thread

import grpc
import pytest

from gpu_worker.multiproc.transport import JoinServer, join
from octavo_core.errors import StartupError
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.pb.ranks_pb2_grpc import ExecutorStub
from octavo_core.protocol.version import PROTOCOL_VERSION
from octavo_core.settings.service import ServiceSettings
from tests.support.certificates import write_certificate
from tests.support.services import PATIENCE

TOKEN = "sésame"
PLAIN = ServiceSettings(internal_token=TOKEN)
PROMPT = b"a prompt that is nobody else's business"


def with_tls(folder, stem):
    cert, key = write_certificate(folder, stem)
    return replace(PLAIN, internal_tls_cert=cert, internal_tls_key=key, internal_tls_ca=cert)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return with_tls(tmp_path_factory.mktemp("tls"), "ours")


def enter(address, service, inbox=None):
    """Join, and with node 0's inbox, see a message arrive there."""
    with join(address, service, lambda *_: None, None) as channel:
        if inbox:
            channel.send(RankMessage(plan=PROMPT))
            assert inbox.get(timeout=PATIENCE)[1].plan == PROMPT


@contextmanager
def listening(serve):
    """A TCP server that calls `serve` with each connection."""
    with ThreadingTCPServer(("127.0.0.1", 0), lambda peer, *_: serve(peer)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


def relay_to(address, seen):
    """What a machine on the path does: it passes bytes on, and keeps a copy."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve(near):
        with socket.create_connection(address) as far, ThreadPoolExecutor() as pool:
            pool.submit(copy, far, near)
            copy(near, far)

    return serve


@pytest.mark.parametrize("token", ["sesame", None])
def test_a_wrong_token_is_refused_and_the_right_one_still_gets_in(node_0, token, caplog):
    server, inbox = node_0(PLAIN)
    for _ in range(2):
        with pytest.raises(StartupError, match=r"refused this node's token.*--internal-token"):
            enter(server.address, ServiceSettings(internal_token=token))
    assert inbox.empty()
    assert caplog.text.count("Refused a caller at 127.0.0.1,") == 1
    enter(server.address, PLAIN, inbox)


def test_a_node_0_without_a_token_refuses_a_caller_with_one(node_0):
    with pytest.raises(StartupError, match="refused this node's token"):
        enter(node_0(ServiceSettings())[0].address, PLAIN)


def test_a_proof_is_good_once_and_for_one_node_0(node_0, monkeypatch):
    calls, serve = [], JoinServer.Join

    def spy(self, incoming, context):
        calls.append([(key, value) for key, value in context.invocation_metadata()])
        return serve(self, incoming, context)

    monkeypatch.setattr(JoinServer, "Join", spy)
    first, inbox = node_0(PLAIN)
    enter(first.address, PLAIN, inbox)
    accepted = calls[-1]
    for server in (first, node_0(PLAIN)[0]):
        with (
            grpc.insecure_channel(f"127.0.0.1:{server.address[1]}") as connection,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            next(ExecutorStub(connection).Join(iter(()), metadata=accepted))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("challenges", [False, True])
def test_a_listener_must_prove_itself_too(node_0, monkeypatch, challenges):
    monkeypatch.setattr(JoinServer, "_accepts", lambda _, nonce, proof: proof or not challenges)
    impostor, _ = node_0(ServiceSettings(internal_token="a guess"))
    with pytest.raises(StartupError, match="lacks the token; check --master-addr"):
        enter(impostor.address, PLAIN)


def test_a_caller_with_the_token_is_not_logged_as_refused(node_0, caplog):
    server, inbox = node_0(PLAIN)
    enter(server.address, PLAIN, inbox)
    assert "Refused" not in caplog.text


def test_a_caller_may_try_again_if_node_0_restarts_after_its_challenge(node_0, monkeypatch):
    monkeypatch.setattr("gpu_worker.multiproc.transport._ask_challenge", lambda *_: "an old one")
    with pytest.raises(ConnectionError, match="restarted"):
        enter(node_0(PLAIN)[0].address, PLAIN)


def test_a_caller_that_comes_too_late_may_try_again(node_0):
    server, inbox = node_0(PLAIN)
    server.accepting = False
    with pytest.raises(ConnectionError, match="complete"):
        enter(server.address, PLAIN)
    assert inbox.empty()


def test_callers_that_stall_are_dropped_and_hold_up_nobody(node_0, monkeypatch):
    monkeypatch.setattr("gpu_worker.multiproc.transport._IDLE_MS", 1500)
    server, inbox = node_0(PLAIN)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(server.address, PATIENCE))
            for _ in range(50)
        ]
        idle[0].sendall(preface[:9])
        idle[1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        enter(server.address, PLAIN, inbox)
        assert all(map(hung_up, idle))


def hung_up(peer):
    """False if the other end is still there after the socket's timeout."""
    try:
        while peer.recv(1024):
            pass
    except ConnectionResetError:
        pass
    except TimeoutError:
        return False
    return True


def test_silent_callers_cannot_use_up_the_file_descriptors(node_0, monkeypatch):
    monkeypatch.setattr("gpu_worker.multiproc.transport._MAX_CONNECTIONS", 3)
    monkeypatch.setattr("gpu_worker.multiproc.transport._IDLE_MS", 600_000)
    server, _ = node_0(PLAIN)
    with ExitStack() as stack:
        peers = [stack.enter_context(socket.create_connection(server.address, 1)) for _ in range(6)]
        assert sorted(map(hung_up, peers)) == [False] * 3 + [True] * 3


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_path_never_sees_the_token_and_under_tls_no_prompt(node_0, tls, encrypted):
    service, seen = tls if encrypted else PLAIN, bytearray()
    server, inbox = node_0(service)
    with listening(relay_to(server.address, seen)) as address:
        enter(address, service, inbox)
    assert TOKEN.encode() not in seen
    assert TOKEN.encode().hex().encode() not in seen
    assert (PROMPT in seen, b"x-octavo-proof" in seen) == (not encrypted, not encrypted)


def test_under_tls_a_listener_must_prove_itself(node_0, tls, tmp_path):
    impostor, inbox = node_0(with_tls(tmp_path, "theirs"))
    with pytest.raises(StartupError, match=r"--internal-tls-\*.*CERTIFICATE_VERIFY_FAILED"):
        enter(impostor.address, tls)
    assert inbox.empty()


@pytest.mark.parametrize("node_0_has_tls", [False, True])
def test_tls_on_one_side_only_is_named(node_0, tls, node_0_has_tls):
    listener, caller = (tls, PLAIN) if node_0_has_tls else (PLAIN, tls)
    with pytest.raises(StartupError, match="differs in TLS"):
        enter(node_0(listener)[0].address, caller)


@pytest.mark.parametrize(
    ("greeting", "error", "complaint"),
    [
        (b"SSH-2.0-OpenSSH\r\n", StartupError, "no node 0"),
        (b"octavo ranks 1\n" + bytes(32), StartupError, f"version 1 .* version {PROTOCOL_VERSION}"),
        (b"", ConnectionError, "hung up"),  # a proxy does so until node 0 is up
    ],
)
def test_a_listener_of_another_kind_is_named(greeting, error, complaint):
    with (
        listening(lambda peer: peer.sendall(greeting)) as address,
        pytest.raises(error, match=complaint),
    ):
        enter(address, PLAIN)
