"""The workers of split.py: fakes that are timed like an 8B model on an H100, with a fake network.

They have the real KV connector and the real client of the scheduler, and share one process. Their
blocks are tiny, but a pull is charged `BYTES_A_TOKEN`. Each worker has one link, which is shared by
all the pulls into it and out of it.

A step takes the longer of reading the weights and computing its tokens, and then reads its
requests' KV. The figures were measured with vLLM 0.26.0 and Llama-3.1-8B in bfloat16 on one H100
80GB. For 64 requests of 1,024 tokens in and 256 out they give 4,000 tokens a second, where 3,968
were measured. They are kind to small steps, which here compute as quickly as large ones.
"""

import argparse
import threading
import time
from collections.abc import Generator, Sequence
from functools import partial

import numpy as np
import uvloop

from gpu_worker.kv_connector.entries import Bytes, Key, Shape
from gpu_worker.kv_connector.transport import Holder, PeerFailed
from octavo_core.protocol.kv_transfer import Role, Tiers
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.runtime import logs
from octavo_core.settings.service import DialSettings, RebalanceSettings, ServiceSettings
from tests.support.fake_engine import FakeEngine, fake_spec
from tests.support.fake_kv import FakeKV
from tests.support.fake_worker import serve_many

VOCAB_SIZE, BLOCK_SIZE = 1000, 16
BYTES_A_TOKEN = 128 * 1024
POOL_TOKENS = 400_000  # in what 16 GB of weights leave of 80 GB
WEIGHT_SECONDS = 6.31e-3  # a token of one short stream
TOKEN_SECONDS = 1 / 40_819  # of 16 prompts of 4,096
CONTEXT_SECONDS = BYTES_A_TOKEN / 2.8e12  # the attention kernel, on 64 contexts of 1,024

SLICE_SECONDS = 0.02  # of a link's time, for each batch of a pull
WAIT_SECONDS = 0.1  # of a query, for its first block


def step_seconds(tokens: int, context: int) -> float:
    return max(WEIGHT_SECONDS, tokens * TOKEN_SECONDS) + context * CONTEXT_SECONDS


class TimedEngine(FakeEngine):
    def __init__(self, spec: ReplicaSpec, kv: FakeKV, slowdown: float) -> None:
        super().__init__(spec, check_kv=False, kv=kv)
        self._slowdown = slowdown

    def _run_steps(self, plan, rows):
        seconds = step_seconds(int(plan.counts.sum()), sum(row.computed for row in rows))
        self._times = self._slowdown * seconds, 0.0
        return super()._run_steps(plan, rows)


class FakeLink:
    """A `Transport` between the workers of this process."""

    def __init__(self, network: dict[str, "FakeLink"], bytes_a_second: float, shape: Shape) -> None:
        self._network, self._shape = network, shape
        self._block_seconds = BYTES_A_TOKEN * BLOCK_SIZE / bytes_a_second
        self._free_at, self._lock = 0.0, threading.Lock()

    def serve(self, holder: Holder) -> str:
        self.holder, address = holder, f"fake-link:{len(self._network) + 1}"
        self._network[address] = self
        return address

    def ask(self, peer: str, names: Sequence[bytes], waits: bool) -> Tiers:
        return self._network[peer].holder.holdings(names, WAIT_SECONDS * waits)

    def pull(
        self, peer: str, keys: Sequence[Key], seconds: float
    ) -> Generator[list[tuple[int, Bytes]], None, None]:
        source, count = self._network[peer], max(1, round(SLICE_SECONDS / self._block_seconds))
        ends = time.monotonic()
        deadline = ends + seconds
        for first in range(0, len(keys), count):
            batch = keys[first : first + count]
            # From the end of the last batch, so that a late wake-up takes none of the link's time.
            ends = max(link.reserve(ends, len(batch)) for link in (source, self))
            buffers = list(np.empty((len(batch), self._shape.block_bytes), np.uint8))
            found = source.holder.read(batch, buffers)
            time.sleep(max(0.0, min(ends, deadline) - time.monotonic()))
            if ends > deadline:
                raise PeerFailed("it was too slow")
            yield [(first + i, buffer) for i, buffer in enumerate(buffers) if found[i]]

    def reserve(self, earliest: float, blocks: int) -> float:
        """When so many blocks will have passed, after those that were reserved before."""
        with self._lock:
            self._free_at = max(self._free_at, earliest) + blocks * self._block_seconds
            return self._free_at

    def wait_until_quiet(self, quiet_seconds: float, most_seconds: float) -> None:
        pass

    def close(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("port", "replicas", "prefill-replicas", "budget"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("gb-per-second", "slowdown"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--scheduler-address", required=True)
    args, _ = parser.parse_known_args()  # a `Cluster` gives every worker a few more
    link = partial(FakeLink, {}, args.gb_per_second * 1e9 / args.slowdown)

    def engine(role: Role) -> FakeEngine:
        sizes = {"vocab_size": VOCAB_SIZE, "num_blocks": POOL_TOKENS // BLOCK_SIZE}
        spec = fake_spec(max_num_batched_tokens=args.budget, role=role, **sizes)
        return TimedEngine(spec, FakeKV(transport=link, token_bytes=BYTES_A_TOKEN), args.slowdown)

    others = Role.DECODE if args.prefill_replicas else Role.BOTH
    roles = [Role.PREFILL if i < args.prefill_replicas else others for i in range(args.replicas)]
    service = ServiceSettings(port=args.port)
    logs.configure("fake", service)
    dial = DialSettings(scheduler_address=(args.scheduler_address,))
    uvloop.run(serve_many(list(map(engine, roles)), service, dial, RebalanceSettings()))


if __name__ == "__main__":
    main()
