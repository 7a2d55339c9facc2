"""Peers and pullers in processes of their own, which are killed and frozen in mid-transfer."""

import asyncio
import signal
import sys
import threading
import time
from contextlib import ExitStack, aclosing, closing, suppress

import psutil
import pytest

from gpu_worker.kv_connector.grpc import links, server
from gpu_worker.kv_connector.transport import PeerFailed
from octavo_core.runtime.rpc import split_address
from tests.support.faulty_proxy import FaultyProxy
from tests.support.kv_peers import FakeHolder, checked, keys_of, shape_of
from tests.support.services import Service, free_port, wait_for

SHAPE = shape_of(2 << 20)
FEW, ENDLESS = keys_of(3), keys_of(4096)


def start(cluster, job, *arguments):
    command = [sys.executable, "-m", "tests.support.kv_peers", job, SHAPE.block_bytes, *arguments]
    log = cluster.folder / f"{job}-{len(cluster.services)}.log"
    cluster.services.append(started := Service(list(map(str, command)), log, None))
    wait_for(lambda: "ready" in started.log or started.process.poll() is not None, job)
    assert started.process.poll() is None, started.log
    return started


def start_peer(cluster, port=None):
    port = port or free_port()
    return start(cluster, "serve", port), f"127.0.0.1:{port}", port


def entries(puller, peer, keys):
    return checked(puller.pull(peer, keys, 200), keys, SHAPE)


def pulls(puller, peer):
    with suppress(PeerFailed):
        return sorted(entries(puller, peer, FEW)) == [0, 1, 2]
    return False


def connections(port):
    own = psutil.Process().net_connections("tcp")
    return sum(bool(each.raddr) and each.raddr.port == port for each in own)


def test_a_peer_killed_in_mid_transfer_is_dropped_and_its_successor_found(cluster, transport):
    process, peer, port = start_peer(cluster)
    puller = transport(SHAPE)
    assert pulls(puller, peer)
    assert connections(port) == 1
    arriving = entries(puller, peer, ENDLESS)
    next(arriving)
    process.kill()
    with pytest.raises(PeerFailed, match="is gone"):
        list(arriving)
    assert "kv-pull" not in {each.name for each in threading.enumerate()}
    wait_for(lambda: not connections(port), "the connections to close", 60)

    process, _, _ = start_peer(cluster, port)
    assert pulls(puller, peer)  # at the first try
    process.kill()  # and this time between calls
    wait_for(lambda: not connections(port), "the idle connections to close", 60)


def test_only_the_first_call_waits_for_a_frozen_peer_and_it_is_used_once_it_thaws(
    cluster, transport
):
    process, peer, _ = start_peer(cluster)
    puller = transport(SHAPE, silence_seconds=1)
    wait_for(lambda: pulls(puller, peer), "a first pull")
    arriving = entries(puller, peer, ENDLESS)
    next(arriving)
    process.signal(signal.SIGSTOP)
    with pytest.raises(PeerFailed, match="has sent nothing"):
        list(arriving)
    with pytest.raises(PeerFailed, match="has stopped answering"):
        puller.ask(peer, [b"a"], False)

    newcomer = transport(SHAPE, silence_seconds=0.1)
    for complaint in ("too slow", "has stopped answering"):
        with pytest.raises(PeerFailed, match=complaint):
            newcomer.ask(peer, [b"a"], False)
    with closing(transport(SHAPE).pull(peer, FEW, 200)) as batches:
        assert next(batches) == []  # so a load can be cancelled meanwhile

    process.signal(signal.SIGCONT)
    wait_for(lambda: pulls(puller, peer), "the peer to be used again", 60)


async def test_a_peer_is_used_again_after_the_network_has_dropped_its_connection_in_silence(
    transport,
):
    address = transport(SHAPE).serve(FakeHolder(SHAPE))
    proxy, puller = FaultyProxy(split_address(address)[1]), transport(SHAPE, silence_seconds=0.3)

    def until_it_pulls():
        wait_for(lambda: pulls(puller, proxy.address), "a pull", 30)

    await proxy.start()
    async with aclosing(proxy):
        await asyncio.to_thread(until_it_pulls)
        await proxy.blackhole(0)
        assert not await asyncio.to_thread(pulls, puller, proxy.address)
        await asyncio.to_thread(until_it_pulls)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_puller_that_dies_or_freezes_holds_nothing(cluster, transport, fate):
    serving = transport(SHAPE, heartbeat_timeout=2)
    peer = serving.serve(FakeHolder(SHAPE))
    puller = start(cluster, "pull", peer, 1)
    assert serving._server._calls
    puller.signal(fate)
    assert pulls(transport(SHAPE), peer)
    wait_for(lambda: not serving._server._calls, "the calls to end", 60)
    assert not serving._server._senders._bytes


def test_connections_beyond_the_limit_are_closed_the_least_used_first(transport, monkeypatch):
    monkeypatch.setattr(links, "MAX_LINKS", 2)
    puller, holder = transport(SHAPE), FakeHolder(SHAPE)
    peers = [transport(SHAPE).serve(holder) for _ in range(3)]
    ports = [int(each.rpartition(":")[2]) for each in peers]
    with closing(entries(puller, peers[0], ENDLESS)) as arriving:
        next(arriving)
        for peer in peers[1:]:
            puller.ask(peer, [b"a"], False)
        for _ in range(20):  # a pull keeps its own
            next(arriving)
    wait_for(lambda: list(map(connections, ports)) == [0, 1, 1], "the first to close", 60)


@pytest.mark.slow
def test_a_crowd_that_does_not_read_takes_bounded_threads_and_memory(cluster, transport):
    process, peer, _ = start_peer(cluster)
    watched, crowd = psutil.Process(process.process.pid), transport(SHAPE)
    assert pulls(crowd, peer)
    threads, memory = watched.num_threads(), watched.memory_info().rss

    def growth():
        return watched.memory_info().rss - memory

    with ExitStack() as stalled:
        for _ in range(server.MAX_CALLS + 20):
            with suppress(PeerFailed):
                next(stalled.enter_context(closing(crowd.pull(peer, ENDLESS, 200))))
        # The pulls are of 8 GiB each. Senders are let in a few at a time, until memory is full.
        wait_for(lambda: growth() > server.MAX_BUFFER_BYTES / 2, "the buffers to fill", 60)
        peaks = [0]
        while (now := growth()) > peaks[-1] + (4 << 20):
            assert now < 2 * server.MAX_BUFFER_BYTES
            peaks.append(now)
            time.sleep(3)
        assert server.MAX_CALLS / 2 < watched.num_threads() - threads < server.MAX_CALLS + 32
        with pytest.raises(PeerFailed, match="limit"):
            transport(SHAPE).ask(peer, [b"a"], False)
    wait_for(lambda: pulls(transport(SHAPE), peer), "the peer to serve again", 60)
    wait_for(lambda: watched.num_threads() < threads + 32, "the crowd's threads to end", 60)
