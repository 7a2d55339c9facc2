"""Traffic and faults together, and the verdict."""

import asyncio
import gc
import math
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice

from tests.soak.fleet import Fleet
from tests.soak.vitals import HOLDERS, Vitals, census_of, held_by, vitals_of
from tests.support.services import Cluster, Service, wait_for

CLIENTS = 96
CHECKPOINTS = 4
MIN_WHOLE = 0.85  # of the requests that were not meant to be refused; 8% leave of their own accord
# What a process may gain over the second half of a run without counting as a leak.
SLACK = Vitals(megabytes=16, threads=4, descriptors=8, children=2)
RELEASE_SECONDS = 60  # that an idle fleet gets to let go of everything


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    # At idle, after each quarter, of the services that have never been restarted.
    vitals: list[dict[str, Vitals]] = field(default_factory=list)
    censuses: list[dict[str, Counter[str]]] = field(default_factory=list)
    held: dict[str, float] = field(default_factory=dict)  # at any of those times, by any service
    shown: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    tracebacks: list[str] = field(default_factory=list)

    def problems(self) -> list[str]:
        found = [f"{n} times {what}" for what, n in self.outcomes.items() if "WRONG" in what]
        found += [f"a traceback in the log of {name}" for name in self.tracebacks]
        found += [f"at idle, {what} was {level}" for what, level in self.held.items()]
        wanted = sum(n for what, n in self.outcomes.items() if not what.startswith("refused"))
        if self.outcomes["whole"] <= MIN_WHOLE * wanted:
            found.append(f"only {self.outcomes['whole']} requests were served whole")
        missing = [what for what, times in self.shown.items() if not times]
        found += [f"there were no {what}, so the run shows too little" for what in missing]
        halfway, end = self.vitals[CHECKPOINTS // 2 - 1], self.vitals[-1]
        for process in halfway.keys() & end.keys():
            signs = zip(Vitals._fields, halfway[process], end[process], SLACK, strict=True)
            found += [
                f"the {sign} of {process} grew from {before} to {after}"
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
    seconds: float = math.inf,
) -> Report:
    """Send `requests`, or as many as fit in `seconds`, and go on for as long as the faults take."""
    with Cluster() as cluster:
        run, has_passed = Run(start(cluster), random.Random(seed)), False
        gc.freeze()  # a collection that walked torch would stall every link
        try:
            await run.through(requests, faults, cases, seconds)
            has_passed = not run.report.problems()
        finally:
            gc.unfreeze()
            await run.fleet.close()
            if not has_passed:
                kept = tempfile.mkdtemp(prefix="octavo-soak-")
                for service in cluster.services:
                    shutil.copy(service.log_path, kept)
                print(f"The logs are kept in {kept}.")
    return run.report


class Run:
    def __init__(self, fleet: Fleet, chance: random.Random) -> None:
        self.fleet, self.report = fleet, Report()
        self._chance = chance
        self._first_pids = {each.process.pid for each in fleet.services}
        self._peaks: dict[str, int] = {}  # of the censuses

    async def through(self, requests: int, faults: int, cases: int, seconds: float) -> None:
        fleet, report, kinds = self.fleet, self.report, self.fleet.faults
        # Every kind comes up before any comes up twice.
        rounds = [self._chance.sample(kinds, len(kinds)) for _ in range(faults)]
        schedule = list(islice(chain(*rounds), faults))
        traffic = await fleet.start(cases, self._chance)
        report.outcomes, self._started = traffic.outcomes, time.monotonic()
        self._requests, self._seconds = requests, seconds
        for part in range(CHECKPOINTS):
            await self._stretch((part + 1) / CHECKPOINTS, schedule[part::CHECKPOINTS])
            await asyncio.to_thread(self._look_at_idle)
        await traffic.close()
        report.seconds = time.monotonic() - self._started
        report.tracebacks = [s.log_path.stem for s in fleet.services if "Traceback" in s.log]
        traffic.events["multi-step plans"] = self._peaks.get("multi-step plans", 0)
        report.shown = fleet.shown() | self._holders_seen()

    def _progress(self) -> float:
        sent = self.report.outcomes.total() / self._requests
        return max(sent, (time.monotonic() - self._started) / self._seconds)

    async def _stretch(self, goal: float, schedule: list[tuple[str, str]]) -> None:
        traffic, left = self.fleet.traffic, list(schedule)

        async def client(own: random.Random) -> None:
            while left or self._progress() < goal:
                await traffic.send(own)

        async with asyncio.TaskGroup() as group:
            chances = [random.Random(self._chance.random()) for _ in range(1 + CLIENTS)]
            chores = group.create_task(self.fleet.do_chores(chances.pop()))
            clients = [group.create_task(client(each)) for each in chances]
            while left:
                # Spread over the requests, as far as recovering from each fault allows.
                due = goal - len(left) / (len(schedule) + 1) / CHECKPOINTS
                while self._progress() < due:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                await self._inflict(*left[0])
                del left[0]
            await asyncio.wait(clients)
            chores.cancel()

    async def _inflict(self, fault: str, target: str) -> None:
        await asyncio.to_thread(self._look_under_load)
        seconds, outcomes = time.monotonic() - self._started, dict(self.report.outcomes)
        print(f"{time.strftime('%X')} {seconds:.0f} s: {fault} {target}; {outcomes}", flush=True)
        await self.fleet.suffer(fault, target, self._chance)
        self.report.faults[f"{fault} {target}"] += 1

    def _look_under_load(self) -> None:
        self.fleet.note_counters()
        if not all(self._holders_seen().values()):
            self._take_census(self.fleet.services)

    def _take_census(self, services: list[Service]) -> dict[str, Counter[str]]:
        censuses = census_of(services)
        for census in censuses:
            self._peaks |= {name: max(n, self._peaks.get(name, 0)) for name, n in census.items()}
        return {each.log_path.stem: census for each, census in zip(services, censuses, strict=True)}

    def _holders_seen(self) -> dict[str, int]:
        """A name that is in no census, or is never above 0, would prove nothing at idle."""
        seen = {}
        for what in self.fleet.holders:
            peaks = [self._peaks.get(name) for name in HOLDERS[what]]
            seen[f"holders of {what} in use"] = 0 if None in peaks else sum(peaks)
        return seen

    def _look_at_idle(self) -> None:
        fleet, report = self.fleet, self.report
        wait_for(fleet.is_whole, "every replica")
        deadline = time.monotonic() + RELEASE_SECONDS
        while (held := held_by(fleet.services)) and time.monotonic() < deadline:
            time.sleep(0.5)
        report.held |= held
        fleet.note_counters()
        old = [each for each in fleet.services if each.process.pid in self._first_pids]
        report.vitals.append({k: v for each in old for k, v in vitals_of(each).items()})
        report.censuses.append(self._take_census(old))
        print(f"Idle, with {held or 'nothing'} held.", flush=True)
