"""Prefill and decode apart, against as many plain replicas, under long prompts and running streams.

    python -m benchmarks.fleet.split [--gb-per-second 1.9] [--only chunks|mixes|links|throughput]

Routers, scheduler and Redis are the real ones. The workers are fakes, timed like an 8B model on an
H100, and so is the link between them; see fake_link.py. No prompt shares a prefix with another.
Chats and long prompts arrive at random, the same in every trial, and every stream is timed.

Steps, links and arrivals run `--slowdown` times slower than they would, and the figures are scaled
back. That keeps the host's cost out of them, and keeps the routers from merging tokens. The last
column is the share of the machine's cores that was in use: near 100%, raise `--slowdown`.
"""

import argparse
import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from typing import NamedTuple

import httpx2
import numpy as np
import psutil
import uvloop

from benchmarks.fleet.fake_link import BYTES_A_TOKEN, TOKEN_SECONDS, VOCAB_SIZE
from benchmarks.harness import argument_parser, print_header, print_row
from octavo import AsyncClient, SamplingParams
from scheduler_svc.core.kv_loads.rates import MIN_SAMPLES
from tests.fleet.traffic import connect, expect_replicas
from tests.support.services import Cluster

REPLICAS, ROUTERS = 4, 4
CHAT_TOKENS, REPLY_TOKENS = 128, (100, 300)
CALLS_A_SECOND = 18.0
DEFAULT_BUDGET, SMALL_BUDGET = 8192, 512  # --max-num-batched-tokens
OTHER_LINKS = (0.5, 1.0, 3.0)  # GB/s
SATURATING_CLIENTS = 512  # each asks again as soon as it has its reply
SATURATING_CALLS, RAMP_SECONDS = 1200, 1.0
WARM_UP_SECONDS = 2.5  # longer than a call lasts
PRIMING_TOKENS = 600


class Mix(NamedTuple):
    """The long prompts: their share of the calls, and their tokens."""

    share: float
    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.share:.0%} of {self.least:,} to {self.most:,}"


# A long prompt stretches one step. Only if over 1% of steps hold one does that show in the p99.
MIX = Mix(0.5, 1000, 2000)
OTHER_MIXES = Mix(0.15, 3000, 7000), Mix(0.5, 3000, 7000)


class Setup(NamedTuple):
    prefill_replicas: int = 0
    gb_per_second: float = 1.0
    budget: int = DEFAULT_BUDGET
    mix: Mix = MIX

    def __str__(self) -> str:
        if prefills := self.prefill_replicas:
            return f"{prefills} prefill, {REPLICAS - prefills} decode, {self.gb_per_second:g} GB/s"
        return f"{REPLICAS} plain, steps of {self.budget:,}"


class Call(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    salt: str


def calls(mix: Mix) -> Iterator[Call]:
    draw = random.Random(0)
    for number in count():
        kind, length = draw.random(), draw.randint(mix.least, mix.most)
        reply = draw.randint(*REPLY_TOKENS)
        prompt = [number % VOCAB_SIZE] * (length if kind < mix.share else CHAT_TOKENS)
        yield Call(prompt, SamplingParams(max_tokens=reply, ignore_eos=True), str(number))


@dataclass
class Clock:
    """The time of the modelled fleet, in seconds since a trial began."""

    slowdown: float
    began: float = field(default_factory=time.monotonic)

    def now(self) -> float:
        return (time.monotonic() - self.began) / self.slowdown

    async def sleep_until(self, moment: float) -> None:
        await asyncio.sleep((moment - self.now()) * self.slowdown)


@dataclass
class Times:
    """Of one kind of call."""

    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    splits: int = 0


class Latency(NamedTuple):
    chats: Times
    long: Times
    cpu_percent: float

    def gap(self, percentile: float) -> float:
        return float(np.percentile(self.chats.gaps + self.long.gaps, percentile))

    @property
    def split_share(self) -> float:
        return self.long.splits / len(self.long.first_tokens)


async def steady(clients: Sequence[AsyncClient], mix: Mix, clock: Clock, seconds: float) -> Latency:
    chats, long, ends = Times(), Times(), WARM_UP_SECONDS + seconds

    async def ask(client: AsyncClient, call: Call) -> None:
        times = long if len(call.prompt) > CHAT_TOKENS else chats
        sent, first, last = clock.now(), None, 0.0
        async for delta in client.generate_stream(call.prompt, call.params, cache_salt=call.salt):
            now = clock.now()
            if first and WARM_UP_SECONDS <= now < ends:
                times.gaps += [now - last] + [0.0] * (len(delta.token_ids) - 1)
            first, last = first or now, now
        if first and sent >= WARM_UP_SECONDS:
            times.first_tokens.append(first - sent)
            times.splits += bool(delta.receipt and delta.receipt.transferred_tokens)

    due, draw = 0.0, random.Random(1)
    async with asyncio.TaskGroup() as tasks:
        for client, call in zip(cycle(clients), calls(mix)):
            if (due := due + draw.expovariate(CALLS_A_SECOND)) >= ends:
                break
            await clock.sleep_until(due)
            tasks.create_task(ask(client, call))
        cpu_percent = psutil.cpu_percent()
    return Latency(chats, long, cpu_percent)


class Throughput(NamedTuple):
    prompt_tokens: float  # a second
    output_tokens: float
    split_share: float
    cpu_percent: float


async def saturated(url: str, clock: Clock) -> Throughput:
    """The same calls are timed from first to last, so that no fleet gains by putting long ones off.

    Replies are not streamed, which for so many would take more of the host than all else.
    """
    asked = list(islice(calls(MIX), SATURATING_CALLS))
    left, splits = iter(asked), []

    async def work(number: int) -> None:
        await clock.sleep_until(RAMP_SECONDS * number / SATURATING_CLIENTS)
        async with httpx2.AsyncClient(timeout=None, verify=False, trust_env=False) as client:
            for prompt, params, salt in left:
                body = {"prompt": prompt, "max_tokens": params.max_tokens, "cache_salt": salt}
                reply = await client.post(f"{url}/v1/completions", json=body | {"ignore_eos": True})
                [choice] = reply.raise_for_status().json()["choices"]
                if len(prompt) > CHAT_TOKENS:
                    splits.append(choice["receipt"]["transferred_tokens"] > 0)

    await asyncio.gather(*map(work, range(SATURATING_CLIENTS)))
    tokens = np.sum([(len(each.prompt), each.params.max_tokens) for each in asked], axis=0)
    prompts, outputs = tokens / clock.now()
    return Throughput(prompts, outputs, sum(splits) / len(splits), psutil.cpu_percent())


async def prime(client: AsyncClient, decoders: int) -> None:
    """Let each decoder time its link. Until it has, routers take any link to be quick."""
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    for turn in range(MIN_SAMPLES + 1):
        prompts = ([turn * REPLICAS + each] * PRIMING_TOKENS for each in range(decoders))
        await asyncio.gather(*(client.generate(prompt, params) for prompt in prompts))


class Bench:
    """Each trial has new workers."""

    def __init__(self, cluster: Cluster, seconds: float, slowdown: float) -> None:
        redis_url = cluster.redis().ready().url
        self._cluster, self._seconds, self._slowdown = cluster, seconds, slowdown
        self._scheduler = cluster.scheduler(redis_url=redis_url)
        self._routers = [
            cluster.router(self._scheduler, redis_url=redis_url) for _ in range(ROUTERS)
        ]
        self._latencies: dict[Setup, Latency] = {}

    @contextlib.asynccontextmanager
    async def _clients(self, setup: Setup) -> AsyncIterator[Sequence[AsyncClient]]:
        options = {"replicas": REPLICAS, "slowdown": self._slowdown, **setup._asdict()}
        del options["mix"]
        workers = self._cluster.fake_worker(
            self._scheduler, b"", "benchmarks.fleet.fake_link", **options
        )
        async with contextlib.AsyncExitStack() as stack:
            connected = [await connect(router, REPLICAS) for router in self._routers]
            clients = [await stack.enter_async_context(each) for each in connected]
            await prime(clients[0], REPLICAS - setup.prefill_replicas)
            psutil.cpu_percent()  # the next reading counts from here
            yield clients
            workers.kill()
            for client in clients:
                await expect_replicas(client, 0)

    async def latency(self, setup: Setup) -> Latency:
        if setup not in self._latencies:
            async with self._clients(setup) as clients:
                clock = Clock(self._slowdown)
                found = await steady(clients, setup.mix, clock, self._seconds)
                self._latencies[setup] = found
        return self._latencies[setup]

    async def throughput(self, setup: Setup) -> Throughput:
        async with self._clients(setup):
            return await saturated(self._routers[0].http_url, Clock(self._slowdown))


def milliseconds(seconds: list[float], *percentiles: float) -> str:
    return " / ".join(f"{each:,.0f}" for each in 1000 * np.percentile(seconds, percentiles))


async def latency_table(bench: Bench, title: str, setups: Sequence[Setup]) -> None:
    """The cut in p99 is against plain replicas at their defaults."""
    gaps = "Inter-token p50 / p99 / p99.9", "Cut in p99", "p99, long prompts' streams"
    waits = "First token p50 / p99, long", "The same, chat"
    print(f"\n{title} (ms)")
    print_header("Replicas", "Long", "Split", *gaps, *waits, "CPU")
    for setup in setups:
        plain = await bench.latency(Setup(mix=setup.mix))
        chats, long, cpu_percent = found = await bench.latency(setup)
        print_row(
            setup,
            setup.mix,
            f"{found.split_share:.0%}",
            milliseconds(chats.gaps + long.gaps, 50, 99, 99.9),
            f"{plain.gap(99) / found.gap(99):.1f}",
            milliseconds(long.gaps, 99),
            milliseconds(long.first_tokens, 50, 99),
            milliseconds(chats.first_tokens, 50, 99),
            f"{cpu_percent:.0f}%",
        )


async def chunks(bench: Bench, split: Setup) -> None:
    plain = [Setup(budget=budget) for budget in (DEFAULT_BUDGET, SMALL_BUDGET)]
    await latency_table(bench, "By the plain replicas' tokens a step", [*plain, split])


async def mixes(bench: Bench, split: Setup) -> None:
    both = [each._replace(mix=mix) for mix in OTHER_MIXES for each in (Setup(), split)]
    await latency_table(bench, "By the long prompts", both)


async def links(bench: Bench, split: Setup) -> None:
    rates = sorted({*OTHER_LINKS, split.gb_per_second})
    setups = [split._replace(gb_per_second=rate) for rate in rates]
    await latency_table(bench, "By the link's rate", setups)
    print(f"\nA replica makes up to {BYTES_A_TOKEN / TOKEN_SECONDS / 1e9:.1f} GB/s of KV.")


async def throughput(bench: Bench, split: Setup) -> None:
    columns = "Replicas", "Split", "Prompt tokens/s", "Output tokens/s", "Of the first row", "CPU"
    print(f"\n{SATURATING_CALLS:,} calls, {SATURATING_CLIENTS} at a time, {MIX.share:.0%} long")
    print_header(*columns)
    slow, first = split._replace(gb_per_second=OTHER_LINKS[0]), 0.0
    for setup in (Setup(), Setup(budget=SMALL_BUDGET), split, slow):
        prompts, outputs, split_share, cpu_percent = await bench.throughput(setup)
        first = first or outputs
        rates = f"{prompts:,.0f}", f"{outputs:,.0f}", f"{outputs / first:.0%}"
        print_row(setup, f"{split_share:.0%}", *rates, f"{cpu_percent:.0f}%")


PARTS = {"chunks": chunks, "mixes": mixes, "links": links, "throughput": throughput}


async def measure(cluster: Cluster, args: argparse.Namespace) -> None:
    print(
        f"{CALLS_A_SECOND:g} calls a second: chats of {CHAT_TOKENS} tokens and long prompts, "
        "with replies of {} to {}. ".format(*REPLY_TOKENS)
        + f"Trials of {args.seconds:g} s, run {args.slowdown:g} times slower and scaled back."
    )
    bench = Bench(cluster, args.seconds, args.slowdown)
    for name in args.only or PARTS:
        await PARTS[name](bench, Setup(args.prefill_replicas, args.gb_per_second))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--gb-per-second", type=float, default=1.9, help="of each worker's link")
    parser.add_argument("--prefill-replicas", type=int, default=2, choices=range(1, REPLICAS))
    parser.add_argument("--seconds", type=float, default=12, help="of each trial, after a warm-up")
    parser.add_argument("--slowdown", type=float, default=2, help="of all but the host's work")
    parser.add_argument("--only", action="append", choices=PARTS, help="by default, all")
    args = parser.parse_args()
    with Cluster() as cluster:
        uvloop.run(measure(cluster, args))


if __name__ == "__main__":
    main()
