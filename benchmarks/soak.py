"""Real services and Redis on loopback, under mixed traffic and a seeded schedule of faults.

python -m benchmarks.soak [--requests 100000] [--faults 100] [--seed 0]
"""

import argparse
import asyncio
import sys

import uvloop

from tests.soak.run import soak


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=45, help="after which it gives up")
    args = parser.parse_args()
    async with asyncio.timeout(60 * args.minutes):
        report = await soak(args.requests, args.faults, args.seed)
    print(
        f"{report.outcomes.total():,} requests in {report.seconds:.0f} s: {dict(report.outcomes)}"
    )
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    print(f"{report.migrations:,} migrations, {report.preemptions:,} preemptions")
    for service in report.vitals[0]:
        print(
            f"{service} (MiB, threads, descriptors):", *(tuple(v[service]) for v in report.vitals)
        )
    print(*report.problems() or ["Every promise held."], sep="\n")
    return bool(report.problems())


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
