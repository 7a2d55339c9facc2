"""Traffic and faults together, and the verdict."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice

from tests.soak.fleet import Fleet, Vitals
from tests.soak.traffic import Traffic
from tests.support.services import Cluster

CLIENTS = 96
CHECKPOINTS = 4
MIN_WHOLE = 0.85  # of all requests; 8% leave of their own accord
# What a process may gain over the second half of a run without counting as a leak.
SLACK = Vitals(megabytes=16, threads=4, descriptors=8)


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    vitals: list[dict[str, Vitals]] = field(default_factory=list)  # at idle, after each quarter
    shown: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    tracebacks: list[str] = field(default_factory=list)

    def problems(self) -> list[str]:
        found = [f"{n} times {what}" for what, n in self.outcomes.items() if "WRONG" in what]
        found += [f"a traceback in the log of {name}" for name in self.tracebacks]
        if self.outcomes["whole"] <= MIN_WHOLE * self.outcomes.total():
            found.append(f"only {self.outcomes['whole']} requests were served whole")
        missing = [what for what, times in self.shown.items() if not times]
        found += [f"there were no {what}, so the run shows too little" for what in missing]
        halfway, end = self.vitals[CHECKPOINTS // 2 - 1], self.vitals[-1]
        for service in end:
            signs = zip(Vitals._fields, halfway[service], end[service], SLACK, strict=True)
            found += [
                f"the {service}'s {sign} grew from {before} to {after}"
                for sign, before, after, slack in signs
                if after > before + slack
            ]
        return found


async def soak(
    requests: int,
    faults: int,
    seed: int,
    cases: int = 300,
    start: Callable[[Cluster], Fleet] = Fleet,
) -> Report:
    """Send at least `requests`, and go on for as long as the faults take."""
    chance, report = random.Random(seed), Report()
    with Cluster() as cluster:
        fleet = start(cluster)
        # Every kind comes up before any comes up twice.
        rounds = [chance.sample(fleet.faults, len(fleet.faults)) for _ in range(faults)]
        schedule = [(*kind, chance.random()) for kind in islice(chain(*rounds), faults)]
        traffic = fleet.make_traffic(cases, chance)
        await traffic.learn()
        started = time.monotonic()
        for part in range(CHECKPOINTS):
            share = -(-requests // CHECKPOINTS)
            await _stretch(fleet, traffic, share, schedule[part::CHECKPOINTS], chance, report)
            await asyncio.to_thread(fleet.wait_until_idle)
            report.vitals.append(fleet.vitals())
        await traffic.close()
        report.seconds = time.monotonic() - started
        report.tracebacks = [s.log_path.stem for s in cluster.services if "Traceback" in s.log]
        report.outcomes = traffic.outcomes
        report.shown = fleet.shown(traffic)
        if report.problems():
            print(cluster.logs())
    return report


async def _stretch(
    fleet: Fleet, traffic: Traffic, requests: int, schedule: list, chance: random.Random, report
) -> None:
    goal = traffic.outcomes.total() + requests
    left = list(schedule)

    async def client(own: random.Random) -> None:
        while left or traffic.outcomes.total() < goal:
            await traffic.send(own)

    async def saboteur() -> None:
        while left:
            # Spread over the requests, as far as recovering from each fault allows.
            due = goal - requests * len(left) // (len(schedule) + 1)
            while traffic.outcomes.total() < due:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            fault, target, pick = left[0]
            await fleet.suffer(fault, target, pick)
            report.faults[f"{fault} {target}"] += 1
            del left[0]

    async with asyncio.TaskGroup() as group:
        group.create_task(saboteur())
        for _ in range(CLIENTS):
            group.create_task(client(random.Random(chance.random())))
