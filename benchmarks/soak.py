"""Real services and Redis on loopback, under mixed traffic and a seeded schedule of faults.

python -m benchmarks.soak [--requests 100000] [--faults 100] [--seed 0]
                          [--features windowed | --kv full]
"""

import argparse
import sys
from functools import partial

import uvloop

from tests.soak.feature_fleet import VARIANTS, FeatureFleet
from tests.soak.fleet import Fleet
from tests.soak.kv_fleet import CACHES, KVFleet
from tests.soak.run import CHECKPOINTS, Report, soak

MIN_GROWTH = 100  # items, for a container to be listed


def show(report: Report) -> None:
    outcomes = report.outcomes
    print(f"{outcomes.total():,} requests in {report.seconds:.0f} s: {dict(outcomes)}")
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    print(", ".join(f"{times:,} {what}" for what, times in report.shown.items()))
    print("MiB, threads, descriptors and children at idle, after each quarter:")
    for process in report.vitals[-1]:
        print(f"  {process}:", *(tuple(each[process]) for each in report.vitals if process in each))
    print("Objects and containers that grew in the second half:")
    for service, last in report.censuses[-1].items():
        for name, more in (last - report.censuses[CHECKPOINTS // 2 - 1][service]).items():
            if more >= MIN_GROWTH:
                print(f"  {service} {name}:", *(each[service][name] for each in report.censuses))
    print(*report.problems() or ["Every promise held."], sep="\n")


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=45, help="after which it sends fewer")
    fleets = parser.add_mutually_exclusive_group()
    about = "use real workers of this kind, with images, adapters, tiers and pooling models"
    fleets.add_argument("--features", choices=VARIANTS, help=about)
    about = "use fake workers with this kind of cache, and with tiers, peers and roles"
    fleets.add_argument("--kv", choices=CACHES, help=about)
    args = parser.parse_args()
    start = Fleet
    if args.features:
        start = partial(FeatureFleet, variant=args.features)
    elif args.kv:
        start = partial(KVFleet, cache=args.kv)
    report = await soak(args.requests, args.faults, args.seed, 300, start, 60 * args.minutes)
    show(report)
    return bool(report.problems())


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
