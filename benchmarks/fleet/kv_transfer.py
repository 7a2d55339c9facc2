"""How fast KV travels between two processes, beside a bare TCP socket in the same run.

    python -m benchmarks.fleet.kv_transfer [--block-mib 2 0.625] [--gib 1] [--repeats 5]

Both ends are the real transport. The peer copies each block out of a pool, and the puller copies it
into another, as workers on a CPU do; the socket goes from pool to pool. The pools are larger than
any CPU cache. Blocks of 16 tokens are 2 MiB for an 8B model and 0.625 MiB for SmolLM2-360M.

The last columns come from a run in which the peer also makes fake steps: 500 short calls that each
give up the GIL, as torch's do. `GIL wait` is the time in which that thread neither ran nor waited
for a core. It needs Linux.
"""

import multiprocessing
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.harness import argument_parser, print_header, print_row
from gpu_worker.kv_connector.entries import Key, Shape
from gpu_worker.kv_connector.grpc.transport import GrpcTransport
from octavo_core.settings.peers import PeerSettings
from octavo_core.settings.service import ServiceSettings
from tests.support.certificates import write_certificate

POOL_BYTES = 512 << 20
STEP_CALLS = 500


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


def thread_clocks():
    """Seconds on the clock, and those in which this thread ran or waited for a core."""
    waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return np.array([time.perf_counter(), time.thread_time() + waited])


def fake_steps(stop):
    """Milliseconds a step: in all, and waiting for the GIL."""
    values, steps, before = np.ones(8192), 0, thread_clocks()
    while not (steps and stop.is_set()):
        for _ in range(STEP_CALLS):
            np.sqrt(values, out=values)
        steps += 1
    passed, runnable = (thread_clocks() - before) * 1e3 / steps
    return passed, max(0, passed - runnable)


def run_peer(pipe, shape, links):
    pool = make_pool(shape.block_bytes)
    transports = {name: GrpcTransport(settings, shape) for name, settings in links.items()}
    listener = socket.create_server(("127.0.0.1", 0))
    addresses = {name: each.serve(PoolHolder(pool)) for name, each in transports.items()}
    pipe.send((addresses, listener.getsockname()))
    connection, _ = listener.accept()
    stepper, stop = ThreadPoolExecutor(1), threading.Event()
    while order := pipe.recv():
        if order == "cpu":
            pipe.send(time.process_time())
        elif order == "step":
            stop.clear()
            steps = stepper.submit(fake_steps, stop)
        elif order == "stop":
            stop.set()
            pipe.send(steps.result())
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

    def steps_beside(self, work, *arguments):
        """The peer's `fake_steps`, and the result of the work."""
        self.pipe.send("step")
        result = work(*arguments)
        self.pipe.send("stop")
        return *self.pipe.recv(), result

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
    idle, _, _ = puller.steps_beside(time.sleep, 0.3)
    alone = "GB/s", "Of bare TCP", "CPU s a GB: peer, puller"
    print_header("", *alone, "GB/s beside steps", f"A step of {idle:.1f} ms", "GIL wait")
    for way, (peer, own, seconds) in zip(ways, costs, strict=True):
        step, blocked, (_, _, beside) = puller.steps_beside(puller.seconds_a_gb, way, passes)
        alone = f"{1 / seconds:.2f}", f"{costs[0][2] / seconds:.0%}", f"{peer:.2f}, {own:.2f}"
        print_row(way, *alone, f"{1 / beside:.2f}", f"{step:.1f} ms", f"{blocked:.1f} ms")


def measure(shape, links, passes, repeats):
    context = multiprocessing.get_context("spawn")
    pipe, far = context.Pipe()
    peer = context.Process(target=run_peer, args=(far, shape, links), daemon=True)
    peer.start()
    far.close()
    with closing(Puller(pipe, shape, links)) as puller:
        report(puller, passes, repeats)
    peer.join()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--block-mib", type=float, nargs="+", default=[2, 0.625])
    parser.add_argument("--gib", type=float, default=1, help="sent in each repeat")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    sizes = [int(each * 2**20) // 4 * 4 for each in options.block_mib]
    if not all(0 < size <= POOL_BYTES for size in sizes) or options.repeats < 1:
        parser.error(f"--block-mib must be above 0 and at most {POOL_BYTES >> 20}, with a repeat")
    with tempfile.TemporaryDirectory() as folder:
        cert, key = write_certificate(Path(folder))
        tls = {"internal_tls_cert": cert, "internal_tls_key": key, "internal_tls_ca": cert}
        links = {
            name: PeerSettings(service=ServiceSettings(internal_token="benchmark", **more))
            for name, more in {"gRPC": {}, "gRPC with TLS": tls}.items()
        }
        passes = max(1, round(options.gib * 2**30 / POOL_BYTES))
        for size in sizes:
            print(f"\nBlocks of {size / 2**20:g} MiB")
            measure(Shape("benchmark", 1, size, 0), links, passes, options.repeats)


if __name__ == "__main__":
    main()
