"""How fast KV travels between two processes, beside a bare TCP socket in the same run.

    python -m benchmarks.kv_transfer [--block-mib 2] [--gib 2] [--repeats 3]

Both ends are the real transport. The peer copies each block out of a pool, and the puller copies it
into another, as workers on a CPU do; the socket goes from pool to pool. The pools are larger than
any CPU cache. `GIL wait` is how much later than when idle a thread of the puller or the peer wakes
from a sleep of 1 ms, on average and at the 99th percentile: what a step's thread would lose.
"""

import argparse
import multiprocessing
import socket
import statistics
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.service import ServiceSettings
from tests.support.certificates import write_certificate

POOL_BYTES = 512 << 20


def make_pool(block_bytes):
    """Each block is filled with its own number."""
    numbers = np.arange(1, POOL_BYTES // block_bytes + 1, dtype=np.uint32)
    return np.repeat(numbers, block_bytes // 4).view(np.uint8).reshape(len(numbers), -1)


class PoolHolder:
    """A fake holder, in whose pool a name is a block's number."""

    def __init__(self, pool):
        self.pool = pool

    def read(self, keys, into):
        for key, buffer in zip(keys, into, strict=True):
            buffer[:] = self.pool[int(key.name)]
        return [True] * len(keys)


def wake_delays(until):
    """Seconds by which sleeps of 1 ms overran."""
    delays = []
    while not until():
        start = time.perf_counter()
        time.sleep(0.001)
        delays.append(time.perf_counter() - start - 0.001)
    return delays


def run_peer(pipe, shape, links):
    pool = make_pool(shape.block_bytes)
    transports = {name: GrpcTransport(settings, shape) for name, settings in links.items()}
    listener = socket.create_server(("127.0.0.1", 0))
    addresses = {name: each.serve(PoolHolder(pool)) for name, each in transports.items()}
    pipe.send((addresses, listener.getsockname()))
    connection, _ = listener.accept()
    while order := pipe.recv():
        if order == "cpu":
            pipe.send(time.process_time())
        elif order == "watch":
            pipe.send(wake_delays(pipe.poll))
            pipe.recv()
        else:
            for block in pool:
                connection.sendall(block)
    for transport in transports.values():
        transport.close()


class Puller:
    def __init__(self, pipe, shape, links):
        self.pipe, self.pool = pipe, make_pool(shape.block_bytes)
        self.transports = {name: GrpcTransport(settings, shape) for name, settings in links.items()}
        self.addresses, bare = pipe.recv()
        self.socket = socket.create_connection(bare)
        self.keys = [Key(0, b"%16d" % number) for number in range(len(self.pool))]

    def fill_pool(self, way):
        if way in self.transports:
            for batch in self.transports[way].pull(self.addresses[way], self.keys, 120):
                for place, entry in batch:
                    self.pool[place] = entry
        else:
            self.pipe.send("send")
            for block in self.pool:
                self.socket.recv_into(block, flags=socket.MSG_WAITALL)

    def check(self, way):
        self.pool[:] = 0
        self.fill_pool(way)
        for number, block in enumerate(self.pool.view(np.uint32), 1):
            assert (block == number).all(), f"{way} has changed a block"

    def clocks(self):
        self.pipe.send("cpu")
        return np.array([self.pipe.recv(), time.process_time(), time.perf_counter()])

    def seconds_a_gb(self, way, passes):
        """Of the peer's CPU, of the puller's, and on the clock."""
        before = self.clocks()
        for _ in range(passes):
            self.fill_pool(way)
        return (self.clocks() - before) / (passes * self.pool.nbytes / 1e9)

    def delays(self, work):
        """Of a thread in the peer, and of one here."""
        thread = threading.Thread(target=work)
        self.pipe.send("watch")
        thread.start()
        own = wake_delays(lambda: not thread.is_alive())
        self.pipe.send("stop")
        return self.pipe.recv(), own

    def close(self):
        self.pipe.send(None)
        for transport in self.transports.values():
            transport.close()


def report(puller, passes, repeats):
    ways = ["bare TCP", *puller.transports]
    for way in ways:
        puller.check(way)
    rounds = [[puller.seconds_a_gb(way, passes) for way in ways] for _ in range(repeats)]
    costs = np.median(rounds, axis=0)
    idle = statistics.mean(puller.delays(lambda: time.sleep(0.3))[1])
    print("| | GB/s | of bare TCP | CPU s a GB: peer, puller | GIL wait, ms: peer, puller |")
    print("|---|---|---|---|---|")
    for way, (peer, own, seconds) in zip(ways, costs, strict=True):
        waits = ""
        if way in puller.transports:
            both = [
                (np.array(d) - idle) * 1e3 for d in puller.delays(lambda w=way: puller.fill_pool(w))
            ]
            waits = ", ".join(f"{d.mean():.2f} (p99 {np.percentile(d, 99):.1f})" for d in both)
        speed = f"{1 / seconds:.2f} | {costs[0][2] / seconds:.0%}"
        print(f"| {way} | {speed} | {peer:.2f}, {own:.2f} | {waits} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--block-mib", type=float, default=2, help="2 is 16 tokens of an 8B model")
    parser.add_argument("--gib", type=float, default=2, help="sent in each repeat")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shape = Shape("benchmark", 1, int(options.block_mib * 2**20) // 4 * 4, 0)
    if not 0 < shape.block_bytes <= POOL_BYTES or options.repeats < 1:
        parser.error(f"--block-mib must be above 0 and at most {POOL_BYTES >> 20}, with a repeat")
    with tempfile.TemporaryDirectory() as folder:
        cert, key = write_certificate(Path(folder))
        tls = {"internal_tls_cert": cert, "internal_tls_key": key, "internal_tls_ca": cert}
        links = {
            name: PeerSettings(service=ServiceSettings(internal_token="benchmark", **more))
            for name, more in {"gRPC": {}, "gRPC with TLS": tls}.items()
        }
        context = multiprocessing.get_context("spawn")
        pipe, far = context.Pipe()
        peer = context.Process(target=run_peer, args=(far, shape, links), daemon=True)
        peer.start()
        far.close()
        with closing(Puller(pipe, shape, links)) as puller:
            report(puller, max(1, round(options.gib * 2**30 / POOL_BYTES)), options.repeats)
        peer.join()


if __name__ == "__main__":
    main()
