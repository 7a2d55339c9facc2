"""Does the doctor's advice help? Misconfigure a real server, ask, obey, and measure again.

python -m benchmarks.doctor_cases [CASE ...]
"""

import argparse
import asyncio
import random
import time
from dataclasses import replace
from itertools import pairwise

import httpx2

from octavo import AsyncClient, SamplingParams
from octavo.supervisor.layout import ServerSettings
from octavo.supervisor.server import local_server
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 40_000), k=length)


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


async def crowd(client: AsyncClient) -> str:
    """16 requests at once, of 16 tokens in and 48 out."""
    started = time.perf_counter()
    await asyncio.gather(*(client.generate(prompt(i, 16), exactly(48)) for i in range(16)))
    return f"{16 * 48 / (time.perf_counter() - started):.1f} output tokens a second"


async def documents(client: AsyncClient) -> str:
    """Three rounds of questions on four documents of 256 tokens."""
    waits = []
    for turn in range(12):
        started = time.perf_counter()
        await client.generate(prompt(turn % 4, 256) + prompt(100 + turn, 8), exactly(1))
        waits.append(time.perf_counter() - started)
    return f"{sum(waits[4:]) / 8 * 1e3:.0f} ms to the first token on a document seen before"


async def long_prompt(client: AsyncClient) -> str:
    """A stream of 64 tokens, joined after its eighth by a prompt of 1,024."""
    times, other = [], None
    async for _ in client.generate_stream(prompt(0, 8), exactly(64)):
        times.append(time.perf_counter())
        if len(times) == 8:
            other = asyncio.create_task(client.generate(prompt(1, 1024), exactly(1)))
    first_token = (await other).outputs[0].receipt.prefill_seconds
    pause = max(after - before for before, after in pairwise(times))
    return f"{pause * 1e3:.0f} ms longest pause; the prompt took {first_token:.1f} s"


CASES = {  # by the finding that each should bring about
    "sequence_cap": (crowd, {"max_num_seqs": 2}),
    "kv_pool": (crowd, {"num_gpu_blocks_override": 12}),
    "prefixes_evicted": (documents, {"num_gpu_blocks_override": 40}),
    "prefill_stalls": (long_prompt, {"max_num_batched_tokens": 2048}),
}


def measure(workload, worker: WorkerSettings) -> tuple[str, dict]:
    async def run(address: str) -> str:
        async with AsyncClient(address) as client:
            return await workload(client)

    service = ServiceSettings(port=0, grpc_port=0, log_level="warning")
    with local_server(MODEL, ServerSettings(worker, service=service)) as server:
        figure = asyncio.run(run(server.grpc_address))
        findings = httpx2.get(f"{server.http_url}/doctor").json()["findings"]
    return figure, {finding["code"]: finding for finding in findings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    for case in parser.parse_args().cases or CASES:
        workload, mistake = CASES[case]
        worker = WorkerSettings(**mistake)
        before, findings = measure(workload, worker)
        print(f"{case}: with {mistake}, {before}; findings: {list(findings)}")
        finding = findings[case]
        print(f"  {finding['title']}. {finding['evidence']}")
        advice = {finding["flag"].removeprefix("--").replace("-", "_"): finding["value"]}
        after, findings = measure(workload, replace(worker, **advice))
        print(f"  with {advice}, {after}; findings: {list(findings)}", flush=True)


if __name__ == "__main__":
    main()
