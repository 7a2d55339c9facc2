"""Both ends over real sockets, in one process. test_processes.py kills and freezes them."""

import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import grpc
import numpy as np
import pytest

from gpu_worker.kv_connector.entries import Key
from gpu_worker.kv_connector.grpc import frames, server, wire
from gpu_worker.kv_connector.transport import PeerFailed
from octavo_core.errors import StartupError
from octavo_core.pb import kv_peer_pb2 as pb
from octavo_core.protocol.kv_transfer import STATE
from octavo_core.runtime import rpc
from tests.support.certificates import write_certificate
from tests.support.kv_peers import TOKEN, FakeHolder, checked, keys_of, shape_of
from tests.support.services import free_port, wait_for

SMALL, LARGE = shape_of(), shape_of(2 << 20)
KEYS = keys_of(3)
ENDLESS = keys_of(4096)  # of large blocks, far more than any buffer holds


def pull(puller, peer, keys=KEYS, shape=SMALL, seconds=120):
    return sorted(checked(puller.pull(peer, keys, seconds), keys, shape))


def begin_pull(puller, peer):
    """One of which a single entry has been taken."""
    entries = checked(puller.pull(peer, ENDLESS, 120), ENDLESS, LARGE)
    next(entries)
    return closing(entries)


def assert_refused(puller, peer, complaint):
    with pytest.raises(PeerFailed, match=complaint):
        puller.ask(peer, [b"a"], False)
    with pytest.raises(PeerFailed, match=complaint):
        pull(puller, peer)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The flags of two fleets."""
    folder = tmp_path_factory.mktemp("tls")
    return [
        {"internal_tls_cert": cert, "internal_tls_key": key, "internal_tls_ca": cert}
        for cert, key in (write_certificate(folder, stem) for stem in ("ours", "theirs"))
    ]


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        (shape_of(7, 3), 3000),
        (shape_of(640 << 10, 2), 8),
        (shape_of(frames.MAX_FRAME_BYTES, 2), 2),
        (shape_of(frames.MAX_MESSAGE_BYTES + 1, 3), 2),
    ],
    ids=["many to a frame", "one to a frame", "the largest frame", "larger than a message"],
)
def test_the_entries_that_a_peer_has_arrive_whole_and_once(transport, shape, count):
    peer = transport(shape).serve(FakeHolder(shape))
    keys = [Key(group, b"%d" % number) for number in range(count) for group in (0, 1, STATE)]
    lost = range(1, len(keys), 4)
    for place in lost:
        keys[place] = Key(keys[place].group, b"lost")
    assert pull(transport(shape), peer, keys, shape) == sorted({*range(len(keys))} - {*lost})


def test_more_names_than_a_call_may_have_take_several(transport, monkeypatch):
    monkeypatch.setattr(wire, "MAX_NAMES", 100)
    holder, keys = FakeHolder(SMALL), keys_of(250)
    keys[199] = Key(0, b"lost")
    names = [key.name for key in keys]
    peer, puller = transport().serve(holder), transport()
    tiers = puller.ask(peer, names, True)
    assert holder.waits == [wire.WAIT_SECONDS, 0, 0]
    assert np.array_equal(tiers, holder.holdings(names))
    assert pull(puller, peer, keys) == [*range(199), *range(200, 250)]
    assert (pull(puller, peer, []), puller.ask(peer, [], False).size) == ([], 0)


def test_a_peer_is_reached_by_ipv6(transport):
    peer = transport(host="::1", toward=("[::1]:1",)).serve(FakeHolder(SMALL))
    assert peer.startswith("[::1]:")
    assert pull(transport(), peer) == [0, 1, 2]


@pytest.mark.parametrize(("own", "shown"), [(TOKEN, None), (TOKEN, "other"), (None, TOKEN)])
def test_both_ends_need_the_same_token(transport, own, shown):
    holder = FakeHolder(SMALL)
    peer = transport(internal_token=own).serve(holder)
    assert_refused(transport(internal_token=shown), peer, "the same --internal-token")
    assert (holder.entries_read, holder.waits) == (0, [])
    assert pull(transport(internal_token=own), peer) == [0, 1, 2]


def test_both_ends_need_tls_from_the_same_authority(transport, tls):
    ours, theirs = tls
    holder = FakeHolder(SMALL)
    secure, plain = transport(**ours).serve(holder), transport().serve(holder)
    misnamed = ours | {"internal_tls_name": "another"}
    for flags, peer in [({}, secure), (theirs, secure), (misnamed, secure), (ours, plain)]:
        assert_refused(transport(**flags), peer, "differs in TLS")
    assert_refused(transport(**ours, internal_token="other"), secure, "--internal-token")
    assert (holder.entries_read, holder.waits) == (0, [])
    assert pull(transport(internal_tls_ca=ours["internal_tls_ca"]), secure) == [0, 1, 2]


def test_a_certificate_is_renewed_while_workers_run(transport, tls, tmp_path):
    old, new = tls
    flags = {name: shutil.copy(file, tmp_path / name) for name, file in old.items()}
    flags = {name: str(file) for name, file in flags.items()}
    peer, connected = transport(**flags).serve(FakeHolder(SMALL)), transport(**flags)
    assert pull(connected, peer) == [0, 1, 2]
    cert = tmp_path / "internal_tls_cert"
    for halfway in cert.unlink, cert.touch, lambda: shutil.copy(new["internal_tls_cert"], cert):
        halfway()
        assert pull(transport(**old), peer) == [0, 1, 2]
    for name, file in new.items():
        shutil.copy(file, flags[name])
    assert pull(transport(**flags), peer) == pull(connected, peer) == [0, 1, 2]
    assert_refused(transport(**old), peer, "differs in TLS")


def test_a_certificate_with_the_wrong_key_is_refused_at_start(transport, tls):
    flags = tls[0] | {"internal_tls_key": tls[1]["internal_tls_key"]}
    with pytest.raises(StartupError, match="a PEM pair"):
        transport(port={"kv_serve": "on"}, **flags).serve(FakeHolder(SMALL))


@pytest.mark.parametrize(
    "change", [{"layout": "other"}, {"groups": 1}, {"block_bytes": 32}, {"snapshot_blocks": 1}]
)
def test_another_layout_is_refused(transport, change):
    peer = transport().serve(FakeHolder(SMALL))
    assert_refused(transport(SMALL._replace(**change)), peer, "another layout: tests .* this rank")


@pytest.mark.parametrize("peer", ["", "127.0.0.1", "127.0.0.1:65536", ":1"])
def test_a_malformed_address_is_a_failed_peer(transport, peer):
    assert_refused(transport(), peer, "HOST:PORT")


def test_an_address_that_failed_is_tried_afresh_by_the_next_call(transport):
    port, puller = free_port(), transport()
    assert_refused(puller, f"127.0.0.1:{port}", "is gone")
    peer = transport(port={"kv_port": port}).serve(FakeHolder(SMALL))
    assert pull(puller, peer) == [0, 1, 2]


@contextmanager
def fake_peer(reply, proves=True):
    """Answers every call with these bytes. Yields its address, and the headers that it gets."""
    seen = []

    def answer(_, context):
        seen.extend(context.invocation_metadata())
        if proves:
            context.send_initial_metadata([wire.Proof(TOKEN, "holder").header])
        else:  # the best that it can do
            context.send_initial_metadata([each for each in seen if "proof" in each.key][:1])
        yield reply

    method = grpc.unary_stream_rpc_method_handler(answer)
    service = wire.ASK.split("/")[1]
    handler = grpc.method_handlers_generic_handler(service, {"Ask": method, "Pull": method})
    with ThreadPoolExecutor(2) as threads:
        fake = grpc.server(threads, [handler])
        port = fake.add_insecure_port("127.0.0.1:0")
        fake.start()
        try:
            yield f"127.0.0.1:{port}", seen
        finally:
            fake.stop(None).wait()


def test_what_listens_at_a_stale_address_is_not_believed_and_learns_no_token(transport):
    [frame] = frames.FrameWriter(FakeHolder(SMALL), KEYS, [64] * 3)
    with fake_peer(frame) as (peer, _):
        assert pull(transport(), peer) == [0, 1, 2]
    with fake_peer(frame, proves=False) as (peer, seen):
        with pytest.raises(PeerFailed, match="no proof"):
            pull(transport(), peer)
        assert rpc.TOKEN_HEADER not in dict(seen)
        assert TOKEN.encode() not in dict(seen).values()
    answer = pb.Answer(tiers=bytes(3)).SerializeToString()
    with fake_peer(answer, proves=False) as (peer, _), pytest.raises(PeerFailed, match="no proof"):
        transport().ask(peer, [b"a"], False)


@pytest.mark.parametrize(
    "reply",
    [
        b"\xff" * 40,
        bytes(frames.MAX_MESSAGE_BYTES + 1),
        pb.Answer(tiers=bytes(2)).SerializeToString(),
        pb.Answer(tiers=b"\0\0\4").SerializeToString(),
    ],
    ids=["noise", "too large", "too few tiers", "no such tier"],
)
def test_a_malformed_reply_is_a_failed_peer(transport, reply):
    with fake_peer(reply) as (peer, _):
        assert_refused(transport(), peer, "has sent|has refused")


def test_a_bit_that_changes_on_the_way_fails_the_pull(transport):
    def relay(source, sink, damaged_at):
        with suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if 0 <= damaged_at < len(data):
                    data[damaged_at] ^= 1
                damaged_at -= len(data)
                sink.sendall(data)

    peer, puller = transport(LARGE).serve(FakeHolder(LARGE)), transport(LARGE)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(3) as threads:
        relayed = rpc.join_address(*listener.getsockname())
        pulled = threads.submit(pull, puller, relayed, keys_of(1), LARGE)
        with listener.accept()[0] as near, socket.create_connection(rpc.split_address(peer)) as far:
            threads.submit(relay, near, far, -1)
            threads.submit(relay, far, near, 10_000)
            failure = pulled.exception()
            for each in (near, far):  # closing would not wake the threads that read them
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
    assert isinstance(failure, PeerFailed)
    assert "checksum" in str(failure)


@pytest.mark.parametrize(
    ("names", "groups", "seconds", "complaint"),
    [
        ([b"a"] * (wire.MAX_NAMES + 1), [0] * (wire.MAX_NAMES + 1), 60, "may have 16384 names"),
        ([bytes(wire.MAX_REQUEST_BYTES)], [0], 60, "larger than max"),
        ([b"a"], [], 60, "needs a group"),
        ([b"a"], [2], 60, "needs a group"),
        ([b"a"], [STATE], 60, "needs a group"),
        ([b"a"], [0], None, "needs a deadline"),
    ],
    ids=["names", "bytes", "no group", "unknown group", "no state", "no deadline"],
)
def test_a_call_beyond_the_limits_is_refused(transport, names, groups, seconds, complaint):
    holder = FakeHolder(SMALL)
    peer = transport().serve(holder)
    headers = wire.Proof(TOKEN, "puller").header, (wire.LAYOUT_HEADER, wire.describe(SMALL))
    with grpc.insecure_channel(peer, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream(wire.PULL, pb.Wanted.SerializeToString)
        with pytest.raises(grpc.RpcError, match=complaint):
            next(call(pb.Wanted(names=names, groups=groups), seconds, headers))
    assert holder.entries_read == 0
    assert pull(transport(), peer) == [0, 1, 2]


def test_a_holder_that_raises_fails_only_that_pull(transport):
    holder = FakeHolder(SMALL)
    peer, puller = transport().serve(holder), transport()
    holder.read = lambda *_: 1 / 0
    with pytest.raises(PeerFailed, match="division by zero"):
        pull(puller, peer)
    del holder.read
    assert pull(puller, peer) == [0, 1, 2]


def test_readers_that_stall_keep_no_other_waiting(transport, monkeypatch):
    monkeypatch.setattr(server, "MAX_SENDERS", 1)
    peer = transport(LARGE).serve(FakeHolder(LARGE))
    with begin_pull(transport(LARGE), peer):
        assert pull(transport(LARGE), peer, KEYS, LARGE, seconds=20) == [0, 1, 2]


def test_a_pull_for_which_there_is_no_memory_waits_without_seeming_frozen(transport, monkeypatch):
    monkeypatch.setattr(server, "MAX_BUFFER_BYTES", 1)
    monkeypatch.setattr(server, "_HEARTBEAT_SECONDS", 0.02)
    peer = transport(LARGE).serve(FakeHolder(LARGE))
    puller = transport(LARGE, silence_seconds=0.5)
    with begin_pull(transport(LARGE), peer), pytest.raises(PeerFailed, match="deadline"):
        pull(puller, peer, KEYS, LARGE, seconds=1)
    assert pull(transport(LARGE), peer, KEYS, LARGE) == [0, 1, 2]


def test_closing_a_pull_ends_it_at_both_ends(transport):
    holder, serving = FakeHolder(LARGE), transport(LARGE)
    with begin_pull(transport(LARGE), serving.serve(holder)):
        assert serving._server._calls
    assert "kv-pull" not in {each.name for each in threading.enumerate()}
    wait_for(lambda: not serving._server._calls, "the calls to end", 60)
    assert holder.entries_read < len(ENDLESS) / 10


@pytest.mark.parametrize("end", [0, 1], ids=["holder", "puller"])
def test_closing_a_transport_fails_the_pulls_under_way(transport, end):
    ends = transport(LARGE), transport(LARGE)
    peer = ends[0].serve(FakeHolder(LARGE))
    with begin_pull(ends[1], peer) as entries:
        ends[end].close()
        with pytest.raises(PeerFailed):
            list(entries)
    assert_refused(ends[1], peer, "is gone|has closed")


def test_a_draining_rank_waits_for_a_pull_but_not_for_ever(transport):
    serving = transport(LARGE)
    with ThreadPoolExecutor(1) as threads:
        with begin_pull(transport(LARGE), serving.serve(FakeHolder(LARGE))):
            serving.wait_until_quiet(0, 0.01)
            waiting = threads.submit(serving.wait_until_quiet, 0.01, 600)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        waiting.result(60)
