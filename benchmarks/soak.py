"""Real services and Redis on loopback, under mixed traffic and a seeded schedule of faults.

python -m benchmarks.soak [--requests 100000] [--faults 100] [--seed 0] [--kv full]
"""

import argparse
import asyncio
import sys
from functools import partial

import uvloop

from tests.soak.fleet import Fleet
from tests.soak.kv_fleet import CACHES, KVFleet
from tests.soak.run import soak


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=45, help="after which it gives up")
    about = "use fake workers with this kind of cache, and with tiers, peers and roles"
    parser.add_argument("--kv", choices=CACHES, help=about)
    args = parser.parse_args()
    start = partial(KVFleet, cache=args.kv) if args.kv else Fleet
    async with asyncio.timeout(60 * args.minutes):
        report = await soak(args.requests, args.faults, args.seed, start=start)
    print(
        f"{report.outcomes.total():,} requests in {report.seconds:.0f} s: {dict(report.outcomes)}"
    )
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    print(", ".join(f"{times:,} {what}" for what, times in report.shown.items()))
    for service in report.vitals[0]:
        print(
            f"{service} (MiB, threads, descriptors):", *(tuple(v[service]) for v in report.vitals)
        )
    print(*report.problems() or ["Every promise held."], sep="\n")
    return bool(report.problems())


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
