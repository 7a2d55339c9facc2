"""The four routing policies on chats, on shared documents and on one hot prefix.

    python -m benchmarks.fleet.routing --replicas 8 --pulls
    python -m benchmarks.fleet.routing --replicas 2 --real

Router, scheduler and Redis are the real ones. With --real so are the workers, on a small random
model; otherwise they are fakes that take a fixed time for a step and for each token in it.
Every workload grows with the fleet. Chats and documents each fill most of the fleet's cache, and
so more than one replica's.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import uvloop

from benchmarks.harness import argument_parser, exactly, print_header, print_row
from octavo import AsyncClient
from octavo_core.protocol.hashing import hash_blocks
from tests.fleet.traffic import connect
from tests.support.services import Cluster, Service

POLICIES = ("prefix", "hash-only", "least-loaded", "round-robin")
VOCAB_SIZE, BLOCK_SIZE = 1000, 16
CACHE_BLOCKS = 640  # for each replica, as are the counts below
CLIENTS, REQUESTS, CHATS, DOCUMENTS = 4, 60, 10, 6
SYSTEM_TOKENS, TURN_TOKENS, DOCUMENT_TOKENS, QUESTION_TOKENS = 128, 128, 1024, 16
REPLY = exactly(4)
TOKENS_PER_STEP_TIME = 200  # each this many tokens in a fake's step add its base time again


@dataclass
class Thread:
    """A client's requests, each of which extends the last one and its reply."""

    history: list[int]
    turns: list[list[int]]


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    possible_tokens: int = 0  # what a single cache without limit would have had
    first_token_seconds: list[float] = field(default_factory=list)
    requests: Counter[str] = field(default_factory=Counter)  # by replica
    seen: set[bytes] = field(default_factory=set)

    def offer(self, tokens: list[int]) -> int:
        """Put tokens in the cache without limit, and return how many it had."""
        hashes = hash_blocks(b"", tokens, BLOCK_SIZE)
        held = sum(each in self.seen for each in hashes[: (len(tokens) - 1) // BLOCK_SIZE])
        self.seen.update(hashes)
        return held * BLOCK_SIZE


def words(draw: random.Random, count: int) -> list[int]:
    return draw.choices(range(VOCAB_SIZE), k=count)


def chats(draw: random.Random, replicas: int) -> list[Thread]:
    system = words(draw, SYSTEM_TOKENS)
    return [
        Thread(system, [words(draw, TURN_TOKENS) for _ in range(REQUESTS // CHATS)])
        for _ in range(CHATS * replicas)
    ]


def questions(draw: random.Random, documents: int, count: int) -> list[Thread]:
    shelf = [words(draw, DOCUMENT_TOKENS) for _ in range(documents)]
    return [Thread(draw.choice(shelf), [words(draw, QUESTION_TOKENS)]) for _ in range(count)]


WORKLOADS: dict[str, Callable[[random.Random, int], list[Thread]]] = {
    "chats": chats,
    "documents": lambda draw, n: questions(draw, DOCUMENTS * n, REQUESTS * n),
    "hot prefix": lambda draw, n: questions(draw, 1, REQUESTS * n // 2),
}


async def play(client: AsyncClient, threads: list[Thread], clients: int, salt: str) -> Tally:
    """Each client takes the next turn of a random idle thread, until none is left."""
    tally, draw = Tally(), random.Random(1)

    async def work() -> None:
        while threads:
            thread = threads.pop(draw.randrange(len(threads)))
            prompt = thread.history + thread.turns.pop(0)
            tally.possible_tokens += tally.offer(prompt)
            started, reply = time.perf_counter(), list[int]()
            async for delta in client.generate_stream(prompt, REPLY, cache_salt=salt):
                if not reply:
                    tally.first_token_seconds.append(time.perf_counter() - started)
                reply += delta.token_ids
            assert delta.usage and delta.receipt
            tally.prompt_tokens += len(prompt)
            tally.cached_tokens += delta.usage.cached_tokens
            tally.requests[delta.receipt.replica] += 1
            if thread.turns:
                thread.history = prompt + reply
                tally.offer(thread.history[:-1])  # the last token is never computed
                threads.append(thread)

    await asyncio.gather(*(work() for _ in range(clients)))
    return tally


def start_workers(cluster: Cluster, scheduler: Service, args: argparse.Namespace) -> None:
    if not args.real:
        step = args.step_ms / 1000
        times = {"step_seconds": step, "token_seconds": step / TOKENS_PER_STEP_TIME}
        limits = {"num_blocks": CACHE_BLOCKS, "vocab_size": VOCAB_SIZE, "no_check_kv": True}
        fakes = {"replicas": args.replicas, "kv": args.pulls}
        cluster.fake_worker(scheduler, b"", **fakes, **limits, **times)
        return
    from tests.support.checkpoints import write_checkpoint

    sizes = {"hidden_size": 192, "intermediate_size": 512, "max_position_embeddings": 2048}
    model = write_checkpoint(cluster.folder / "model", vocab_size=VOCAB_SIZE, **sizes)
    for _ in range(args.replicas):
        one_thread = {"OMP_NUM_THREADS": "1"}
        cluster.worker(model, scheduler, num_gpu_blocks_override=CACHE_BLOCKS, env=one_thread)


async def compare(cluster: Cluster, args: argparse.Namespace) -> None:
    redis_url = cluster.redis().ready().url
    scheduler = cluster.scheduler(redis_url=redis_url)
    routers = {
        policy: cluster.router(scheduler, redis_url=redis_url, routing_policy=policy)
        for policy in args.policy or POLICIES
    }
    start_workers(cluster, scheduler, args)
    hits, waits = ("Prompt tokens not computed", "Of the possible"), ("First token p50", "p99")
    print_header("Workload", "Policy", *hits, *waits, "Busiest / mean")
    for workload in args.workload or WORKLOADS:
        for policy, router in routers.items():
            threads = WORKLOADS[workload](random.Random(args.seed), args.replicas)
            async with await connect(router, args.replicas) as client:
                # A salt of its own gives each run a cold cache.
                tally = await play(client, threads, CLIENTS * args.replicas, workload + policy)
            p50, p99 = 1000 * np.percentile(tally.first_token_seconds, [50, 99])
            busiest = max(tally.requests.values()) * args.replicas / tally.requests.total()
            totals = tally.prompt_tokens, tally.possible_tokens
            shares = (f"{tally.cached_tokens / total:.0%}" for total in totals)
            print_row(workload, policy, *shares, f"{p50:.0f} ms", f"{p99:.0f} ms", f"{busiest:.2f}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--real", action="store_true", help="real workers, not fakes")
    parser.add_argument("--pulls", action="store_true", help="fakes pull KV, as real workers do")
    parser.add_argument("--step-ms", type=float, default=20, help="of a fake's empty step")
    parser.add_argument("--policy", action="append", choices=POLICIES, help="by default, all")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default, all")
    parser.add_argument("--seed", type=int, default=0)
    with Cluster() as cluster:
        uvloop.run(compare(cluster, parser.parse_args()))


if __name__ == "__main__":
    main()
