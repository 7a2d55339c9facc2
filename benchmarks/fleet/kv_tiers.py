"""What the tiers and pulls are worth: first tokens, the cost with no reuse, and hits on chats.

    python -m benchmarks.fleet.kv_tiers first-token
    python -m benchmarks.fleet.kv_tiers pull-rate
    python -m benchmarks.fleet.kv_tiers no-reuse
    python -m benchmarks.fleet.kv_tiers chats

Every process is the real one. `pull-rate` and `chats` have small random models, and the others
SmolLM2-360M.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import time
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.fleet import routing
from benchmarks.fleet.fake_link import BYTES_A_TOKEN
from benchmarks.harness import (
    SMOLLM_360M,
    argument_parser,
    exactly,
    print_header,
    print_row,
    random_prompt,
)
from octavo import AsyncClient
from octavo_core.api.call import Receipt
from tests.fleet.traffic import connect, expect_replicas
from tests.support.scraping import metric
from tests.support.services import Cluster, Service

PREFIX_TOKENS, QUESTION_TOKENS = 4000, 16
ONE_PROMPT = {"num_gpu_blocks_override": 256, "max_model_len": 4096}
ONE_TOKEN = exactly(1)
PULLED_TOKENS = 2000
KV_OF_8B = {
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
FRESH_PROMPTS, FRESH_TOKENS = 8, 192
FRESH_REPLY = exactly(32)
CHAT_REPLICAS, CHAT_BLOCKS, CHAT_TURNS, OVERSUBSCRIPTION = 4, 320, 6, 4


# ---- The first token after a long prefix ----


async def ask(client: AsyncClient, prefix: list[int]) -> tuple[float, Receipt]:
    prompt = prefix + random_prompt(QUESTION_TOKENS)
    started = time.perf_counter()
    receipt = (await client.generate(prompt, ONE_TOKEN)).outputs[0].receipt
    assert receipt
    return time.perf_counter() - started, receipt


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def first_token(cluster: Cluster, args: argparse.Namespace) -> None:
    """The pool holds one prefix, so each of two evicts the other."""
    redis_url, disk = cluster.redis().ready().url, cluster.folder / "kv"
    scheduler = cluster.scheduler(redis_url=redis_url)
    router = cluster.router(scheduler, redis_url=redis_url, routing_policy="round-robin")
    tiers = {"kv_offloading_size": 1, "kv_disk_path": disk, "kv_disk_size": 2}
    holder = cluster.worker(args.model, scheduler, **ONE_PROMPT, **tiers)
    prefixes = [random_prompt(PREFIX_TOKENS, seed) for seed in range(2)]
    found: dict[str, list[tuple[float, Receipt]]] = {}
    async with await connect(router, 1) as client:
        found["Computed"] = [await ask(client, prefix) for prefix in prefixes]
        found["Host memory"] = [await ask(client, prefix) for prefix in 2 * prefixes]

        holder.signal(signal.SIGTERM)
        await asyncio.to_thread(holder.wait)
        await expect_replicas(client, 0)
        drop_from_page_cache(disk)
        holder.start()
        await expect_replicas(client, 1)
        found["Disk, after a restart"] = [await ask(client, prefix) for prefix in prefixes]

        cluster.worker(args.model, scheduler, **ONE_PROMPT)
        await expect_replicas(client, 2)
        turns = [await ask(client, prefix) for prefix in 2 * prefixes for _ in range(2)]
        holder_id = found["Disk, after a restart"][0][1].replica
        found["A peer"] = [each for each in turns if each[1].replica != holder_id]
    print_first_tokens(found)


def print_first_tokens(found: dict[str, list[tuple[float, Receipt]]]) -> None:
    """The last two columns show that each prefix came from where its row says."""
    computed = statistics.median(seconds for seconds, _ in found["Computed"])
    print_header("The prefix is from", "First token", "Times sooner", "Restored", "Transferred")
    for source, samples in found.items():
        seconds = [each for each, _ in samples]
        print_row(
            source,
            f"{min(seconds):.2f} to {max(seconds):.2f} s",
            f"{computed / statistics.median(seconds):.0f}",
            min(receipt.restored_tokens for _, receipt in samples),
            min(receipt.transferred_tokens for _, receipt in samples),
        )


# ---- The rate of a pull ----


async def pull_rate(cluster: Cluster, args: argparse.Namespace) -> None:
    """From pool to pool. Each prompt is computed by one worker and then pulled by the other."""
    from tests.support.checkpoints import write_checkpoint

    model = write_checkpoint(cluster.folder / "model", **KV_OF_8B)
    redis_url = cluster.redis().ready().url
    scheduler = cluster.scheduler(redis_url=redis_url)
    router = cluster.router(scheduler, redis_url=redis_url, routing_policy="round-robin")
    for _ in range(2):
        cluster.worker(model, scheduler, dtype="bfloat16", num_gpu_blocks_override=128)
    rates = []
    async with await connect(router, 2) as client:
        for seed in range(args.rounds):
            prompt = random.Random(seed).choices(range(3, 131), k=PULLED_TOKENS)
            await client.generate(prompt, ONE_TOKEN)
            await asyncio.sleep(0.5)  # until Redis knows
            before = _pulled(scheduler)
            await client.generate(prompt, ONE_TOKEN)
            tokens, seconds = np.subtract(_pulled(scheduler), before)
            rates.append(tokens * BYTES_A_TOKEN / seconds / 1e9)
    print(f"{statistics.median(rates):.2f} GB/s, from {min(rates):.2f} to {max(rates):.2f}")


def _pulled(scheduler: Service) -> list[float]:
    names = "kv_loaded_tokens_total", "kv_load_seconds_total"
    return [metric(scheduler, name, source="peer") for name in names]


# ---- Traffic that reuses nothing ----


async def fresh_round(client: AsyncClient) -> float:
    prompts = [random_prompt(FRESH_TOKENS) for _ in range(FRESH_PROMPTS)]
    started = time.perf_counter()
    await asyncio.gather(*(client.generate(prompt, FRESH_REPLY) for prompt in prompts))
    return time.perf_counter() - started


async def no_reuse(cluster: Cluster, args: argparse.Namespace) -> None:
    """Each server's pool holds one round, and its host tier another, so every block spills."""
    pool = {"num_gpu_blocks_override": 128, "max_model_len": 1024}
    host = {"kv_offloading_size": 0.15}
    disk = {"kv_disk_path": cluster.folder / "kv", "kv_disk_size": 0.3}
    setups = {"No tiers": {}, "Host memory": host, "Host memory and disk": host | disk}
    clients = {}
    for name, tiers in setups.items():
        clients[name] = await connect(cluster.serve(args.model, **pool, **tiers), 1)
    seconds: dict[str, list[float]] = {name: [] for name in setups}
    for seed in range(-2, args.rounds):  # the first two fill the pool and the host tier
        for name in random.Random(seed).sample(list(setups), len(setups)):
            taken = await fresh_round(clients[name])
            seconds[name] += [taken] * (seed >= 0)
    print_header("Tiers", "Throughput, to that with none", "Range over the rounds")
    for name, own in seconds.items():
        ratios = [plain / each for plain, each in zip(seconds["No tiers"], own, strict=True)]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print_row(name, f"{statistics.median(ratios):.3f}", spread)
        await clients[name].close()


# ---- Chats that outgrow the pools ----


def many_chats() -> list[routing.Thread]:
    draw, turn = random.Random(0), routing.TURN_TOKENS
    total = OVERSUBSCRIPTION * CHAT_REPLICAS * CHAT_BLOCKS * routing.BLOCK_SIZE
    count = -(-total // (CHAT_TURNS * turn))
    system = routing.words(draw, routing.SYSTEM_TOKENS)
    return [
        routing.Thread(system, [routing.words(draw, turn) for _ in range(CHAT_TURNS)])
        for _ in range(count)
    ]


async def chats(cluster: Cluster, args: argparse.Namespace) -> None:
    """A token has 3 KiB of KV, so a pool has 15 MiB."""
    from tests.support.checkpoints import write_checkpoint

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "max_position_embeddings": 2048}
    model = write_checkpoint(cluster.folder / "model", vocab_size=routing.VOCAB_SIZE, **sizes)
    disk = {"kv_disk_path": cluster.folder / "kv", "kv_disk_size": 0.5}
    setups = {
        "None": {},
        "Host memory of five pools": {"kv_offloading_size": 0.075},
        "Host memory of one pool, and disk": {"kv_offloading_size": 0.015} | disk,
    }
    print_header("Each worker's tiers", "Of the possible hits", "First token p50", "p99")
    for name, tiers in setups.items():
        with Cluster() as fleet:
            redis_url = fleet.redis().ready().url
            scheduler = fleet.scheduler(redis_url=redis_url)
            options = tiers | {"num_gpu_blocks_override": CHAT_BLOCKS}
            for _ in range(CHAT_REPLICAS):
                fleet.worker(model, scheduler, env={"OMP_NUM_THREADS": "1"}, **options)
            router = fleet.router(scheduler, redis_url=redis_url)
            async with await connect(router, CHAT_REPLICAS) as client:
                clients = routing.CLIENTS * CHAT_REPLICAS
                tally = await routing.play(client, many_chats(), clients, "chats")
        waits = 1000 * np.percentile(tally.first_token_seconds, [50, 99])
        hits = tally.cached_tokens / tally.possible_tokens
        print_row(name, f"{hits:.1%}", *(f"{each:.0f} ms" for each in waits))


def main() -> None:
    parts = {
        "first-token": first_token,
        "pull-rate": pull_rate,
        "no-reuse": no_reuse,
        "chats": chats,
    }
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=SMOLLM_360M)
    parser.add_argument("--rounds", type=int, default=7, help="of pull-rate and no-reuse")
    args = parser.parse_args()
    with Cluster() as cluster:
        uvloop.run(parts[args.part](cluster, args))


if __name__ == "__main__":
    main()
