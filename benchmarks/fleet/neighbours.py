"""One API key's first-token time beside another key that is heavy but legal.

    python -m benchmarks.fleet.neighbours [CLIENT ...] [--seconds 24] [--rate 1] [--model MODEL]

It runs a real router, scheduler and worker, by default on a tiny random Llama, where any work of
the host stands out. A fake worker writes the replies that are never read. A row passes if no
request of the light key fails, its p99 is within three times that of the run alone plus two of
the longest steps, and the router's memory stays bounded. It exits with 1 if a row fails.
"""

import asyncio
import json
import multiprocessing
import random
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.fleet import heavy_clients
from benchmarks.harness import (
    MIB,
    SMOLLM_135M,
    argument_parser,
    memory_bytes,
    print_header,
    print_row,
)
from tests.support.services import Cluster, Service, wait_for

REPLY_MEMORY_MIB = 64
# What the router may grow by: its replies, and the work of tokenising or compiling under way.
MAX_GROWTH_MIB = REPLY_MEMORY_MIB + 384
KEYS = [{"name": name, "key": name, "admin": name == "ops"} for name in ("light", "heavy", "ops")]


@dataclass
class Trial:
    first_tokens: list[float]
    failures: list[str]
    longest_step: float
    peak_mib: float
    heavy: Counter

    @property
    def p99(self) -> float:
        return float(np.percentile(self.first_tokens or [np.inf], 99, method="higher"))


async def ask(http: httpx2.AsyncClient, due: float) -> float:
    """Seconds from when the request was due to its first token. Raises if it fails at all."""
    body, first, last = {"model": "real"} | heavy_clients.light_request(), None, ""
    async with http.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                first, last = first or time.monotonic(), line
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
    return first - due


async def light_load(
    http: httpx2.AsyncClient, seconds: float, rate: float
) -> list[float | BaseException]:
    """On a schedule of its own, whatever has become of the earlier requests."""
    started, asked = time.monotonic(), []
    for number in range(round(seconds * rate)):
        due = started + (number + random.random()) / rate
        await asyncio.sleep(due - time.monotonic())
        asked.append(asyncio.create_task(ask(http, due)))
    return await asyncio.gather(*asked, return_exceptions=True)


async def longest_step(http: httpx2.AsyncClient, since: float) -> float:
    response = await http.get(
        "/trace", params={"seconds": time.time() - since}, headers={"x-api-key": "ops"}
    )
    events = response.raise_for_status().json()["traceEvents"]
    real = {each["pid"] for each in events if "(real)" in each.get("args", {}).get("name", "")}
    steps = [each.get("args", {}) for each in events if each["pid"] in real]
    return max(step.get("device_seconds", 0.0) for step in steps)


async def ended_by_the_router(http: httpx2.AsyncClient) -> int:
    """How many of the heavy key's requests have been refused or cut off for load so far."""
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    wanted = {"key": heavy_clients.KEY, "reason": "Overloaded"}.items()
    samples = (sample for family in families for sample in family.samples)
    counters = (each for each in samples if each.name.endswith("failures_total"))
    return int(sum(each.value for each in counters if wanted <= each.labels.items()))


async def run_trial(router: Service, name: str | None, seconds: float, rate: float) -> Trial:
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    client = httpx2.AsyncClient(
        base_url=router.http_url, headers={"x-api-key": "light"}, timeout=60
    )
    async with client as http:
        with ProcessPoolExecutor(1, spawn) as process:
            await loop.run_in_executor(process, heavy_clients.light_request)  # so it has started
            await ask(http, 0)
            since, peak, heavy = time.time(), 0.0, None
            shed_before = await ended_by_the_router(http)
            if name:
                arguments = name, router.port, rate, seconds
                heavy = loop.run_in_executor(process, heavy_clients.run, *arguments)
            light = asyncio.create_task(light_load(http, seconds, rate))
            while not light.done():
                peak = max(peak, memory_bytes("VmRSS", router.process.pid) / MIB)
                await asyncio.wait([light], timeout=0.02)
            statuses = await heavy if heavy else Counter()
        statuses += Counter(shed=await ended_by_the_router(http) - shed_before)
        step = await longest_step(http, since)
    times = [each for each in light.result() if isinstance(each, float)]
    failures = [repr(each) for each in light.result() if isinstance(each, BaseException)]
    return Trial(times, failures, step, peak, statuses)


def tiny_model(folder: Path) -> Path:
    from gpu_worker.checkpoint.hub import fetch_tokenizer
    from tests.support.checkpoints import write_checkpoint

    sizes = {"vocab_size": 49_152, "max_position_embeddings": 8192, "eos_token_id": 2}
    return write_checkpoint(folder / "model", tokenizer=fetch_tokenizer(SMOLLM_135M), **sizes)


def start(cluster: Cluster, model: str | None) -> Service:
    (keys := cluster.folder / "keys.json").write_text(json.dumps({"keys": KEYS}))
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler, api_keys_file=keys, max_reply_memory=REPLY_MEMORY_MIB)
    cluster.fake_worker(scheduler, name="fake", no_check_kv=True, step_seconds=0.01)
    cluster.worker(model or tiny_model(cluster.folder), scheduler, served_model_name="real")
    cluster.ready()
    url, key = f"{router.http_url}/v1/models", {"x-api-key": "light"}
    wait_for(lambda: len(httpx2.get(url, headers=key).json()["data"]) == 2)
    return router


def report(name: str, trial: Trial, quiet: Trial) -> bool:
    """Prints a row, and says whether it passes."""
    bound = 3 * quiet.p99 + 2 * trial.longest_step
    growth = trial.peak_mib - quiet.peak_mib
    passes = trial.p99 <= bound and not trial.failures and growth <= MAX_GROWTH_MIB
    milliseconds = np.median(trial.first_tokens or [np.inf]), trial.p99, trial.longest_step, bound
    cells = [
        name,
        *(f"{each * 1e3:.0f}" for each in milliseconds),
        f"{len(trial.failures)} of {len(trial.failures) + len(trial.first_tokens)}",
        f"{trial.peak_mib:.0f}",
        ", ".join(f"{status}: {number}" for status, number in sorted(trial.heavy.items())[::-1]),
        "yes" if passes else "NO",
    ]
    print_row(*cells, *trial.failures[:1])
    return passes


async def measure(router: Service, names: list[str], seconds: float, rate: float) -> bool:
    await run_trial(router, None, 2, 4)  # warm-up
    quiet = await run_trial(router, None, seconds, rate)
    columns = ["Beside", "p50 ms", "p99 ms", "Longest step ms", "Bound ms", "Failed"]
    columns += ["Router's peak MiB", "Its requests, by status", "Passes"]
    print_header(*columns)
    passed = [report("nobody", quiet, quiet)]
    for name in names:
        passed.append(report(name, await run_trial(router, name, seconds, rate), quiet))
        await asyncio.sleep(2)  # for work that the client has left behind
    return all(passed)


def main() -> None:
    described = (
        f"  {name:20}{getattr(heavy_clients.HeavyClient, name).__doc__}"
        for name in heavy_clients.CLIENTS
    )
    parser = argument_parser(__doc__)
    parser.epilog = "\n".join(["clients:", *described])
    parser.add_argument("clients", nargs="*", default=heavy_clients.CLIENTS, metavar="CLIENT")
    parser.add_argument("--seconds", type=float, default=24, help="beside each client")
    parser.add_argument("--rate", type=float, default=1, help="the light key's requests a second")
    parser.add_argument("--model", help="with a context of 8,192 tokens and a chat template")
    args = parser.parse_args()
    if unknown := set(args.clients) - set(heavy_clients.CLIENTS):
        parser.error(f"no such client: {', '.join(sorted(unknown))}")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with Cluster() as cluster:
        router = start(cluster, args.model)
        passed = uvloop.run(measure(router, args.clients, args.seconds, args.rate))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
