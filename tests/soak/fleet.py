"""The processes under test, the links between them, and the faults that befall both."""

import asyncio
import json
import random
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import redis

from tests.soak.apis import Clients
from tests.soak.cases import Mix
from tests.soak.traffic import ADMIN, KEYS, LIMITED, Router, Traffic
from tests.soak.vitals import samples_of
from tests.support.faulty_proxy import FaultyProxy
from tests.support.scraping import metric
from tests.support.services import PATIENCE, Cluster, Service, free_port, wait_for

MODEL = "model"
HEARTBEAT_SECONDS = 2
COMMON = {"heartbeat_timeout": HEARTBEAT_SECONDS, "drain_timeout": 0.2}
WATCHED = "tests.soak.watched"
PEER_HOST = "127.0.0.2"  # at which a worker's KV ports are relayed
KINDS = {"chat": 40, "text": 25, "long": 10, "grammar": 15, "n": 10}
SHORT_LENGTHS = (2, 3, 4) * 8 + (8, 16, 48)  # a long run is paid for by the token
PROCESS_FAULTS = [
    *(("kill", target) for target in ("worker", "scheduler", "redis")),
    *(("freeze", target) for target in ("worker", "scheduler", "redis")),
    ("drain", "worker"),
    ("drain", "scheduler"),
    ("flush", "redis"),
]
LINKS = "router-scheduler", "scheduler-worker", "worker-worker", "redis link"
FAULTS = [
    *PROCESS_FAULTS,
    *((fault, link) for fault in ("reset", "stall", "blackhole", "slow") for link in LINKS),
    *((fault, "router") for fault in ("kill", "freeze", "drain")),
    ("break", "worker"),
]


class Fleet:
    """Redis, two routers, two schedulers and two real workers on a tiny random model.

    Of each kind of service only the last is ever restarted, so that the others live long enough to
    show a leak. Every connection between services passes through a `FaultyProxy`.
    """

    # So small a model computes a prefix sooner than it could pull one.
    faults: ClassVar = [each for each in FAULTS if "worker-worker" not in each]
    mix = Mix(
        KINDS | {"long": 5, "grammar": 5, "n": 3}, {MODEL: 1}, SHORT_LENGTHS, document_words=40
    )
    salts = 50
    router_parts: ClassVar = [4, 1]  # of the traffic
    routing: ClassVar = {}
    planning: ClassVar = {}
    scheduler_modules = "octavo", "octavo"
    events: ClassVar = ["migrations", "preemptions"]  # that the traffic must have counted
    counters: ClassVar = {}  # and metrics that must have risen, with their labels
    # Of `HOLDERS`, those that must have been seen in use.
    holders: ClassVar = ["requests", "key shares", "replies", "grammars"]

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.links: dict[str, list[FaultyProxy]] = defaultdict(list)
        self._series: dict[tuple, float] = {}
        self.redis = cluster.redis()
        planning = {"scheduling_policy": "priority"} | self.planning | COMMON
        self.schedulers = [
            cluster.scheduler(**self._watched(module), **self._registry(), **planning)
            for module in self.scheduler_modules
        ]
        routing = {"api_keys_file": self._write_keys()} | self.routing | COMMON | self._watched()
        self.routers = [
            cluster.router(self._dial("router-scheduler"), **self._registry(), **routing)
            for _ in self.router_parts
        ]
        self.workers = self._start_workers()
        self.targets = {"worker": self.workers, "scheduler": self.schedulers}
        self.targets |= {"router": self.routers, "redis": [self.redis]}

    def _start_workers(self) -> list[Service]:
        from tests.support.checkpoints import write_checkpoint  # it takes seconds
        from tests.support.texts import write_sentencepiece

        (folder := self.cluster.folder / "model").mkdir()
        sizes = {"vocab_size": 320, "num_hidden_layers": 1, "max_position_embeddings": 1024}
        write_checkpoint(write_sentencepiece(folder), eos_token_id=2, **sizes)
        limits = {"num_gpu_blocks_override": 64, "max_num_seqs": 64}
        return [self._start_worker(folder, MODEL, **limits) for _ in range(2)]

    def _start_worker(self, folder: Path, name: str, schedulers=None, **options) -> Service:
        options |= {"served_model_name": name, "device": "cpu", "kernel_check": "off"}
        options |= COMMON | self._watched()
        return self.cluster.worker(folder, self._dial("scheduler-worker", schedulers), **options)

    def _watched(self, module: str = "octavo") -> dict:
        env = {"WATCHED_MODULE": module, "WATCHED_FOLDER": str(self.cluster.folder)}
        return {"program": [sys.executable, "-m", WATCHED], "env": env | {"OMP_NUM_THREADS": "1"}}

    def _link(self, kind: str, target: int, *at) -> str:
        self.links[kind].append(link := FaultyProxy(target, *at))
        return link.address

    def _dial(self, kind: str, schedulers: list[Service] | None = None) -> list[str]:
        return [self._link(kind, each.grpc_port) for each in schedulers or self.schedulers]

    def _registry(self) -> dict:
        return {"redis_url": f"redis://{self._link('redis link', self.redis.port)}"}

    def _peering(self, ranks: int = 1) -> dict:
        first = free_port()
        for port in range(first, first + ranks):
            self._link("worker-worker", port, PEER_HOST, port)
        return {"kv_port": first, "kv_advertise_host": PEER_HOST}

    def _write_keys(self) -> Path:
        keys = {key: {"name": key[3:], "key": key, "weight": 1 + i} for i, key in enumerate(KEYS)}
        keys[ADMIN]["admin"], keys[LIMITED]["requests_per_minute"] = True, 2
        (path := self.cluster.folder / "keys.json").write_text(
            json.dumps({"keys": [*keys.values()]})
        )
        return path

    @property
    def services(self) -> list[Service]:
        """Octavo's own."""
        return [each for each in self.cluster.services if each is not self.redis]

    async def start(self, cases: int, chance: random.Random) -> Traffic:
        for links in self.links.values():
            for link in links:
                await link.start()
        await asyncio.to_thread(self.cluster.ready)
        await asyncio.to_thread(wait_for, self.is_whole, "every replica")
        clients = [Clients(each.grpc_address, each.http_url, list(KEYS)) for each in self.routers]
        routers = list(map(Router, clients, self.router_parts))
        self.traffic = Traffic(routers, self.mix.draw(cases, chance), self.salts)
        await self.traffic.learn()
        return self.traffic

    async def close(self) -> None:
        await asyncio.gather(*(link.aclose() for links in self.links.values() for link in links))

    async def do_chores(self, chance: random.Random) -> None:
        """What goes on beside the clients and the faults, until it is cancelled."""

    def is_whole(self) -> bool:
        """Every router has every replica, and none is taken out."""
        for each in self.services:
            assert each.process.poll() is None, f"{each.log_path.stem} has exited by itself"
        replicas = len(self.services) - len(self.routers) - len(self.schedulers)
        return all(metric(each, "replicas") == replicas for each in self.routers)

    def note_counters(self) -> None:
        """A replica's series go when it does, so this is called before each fault."""
        for service in (*self.routers, *self.schedulers) if self.counters else ():
            for sample in samples_of(service):
                for what, (name, labels) in self.counters.items():
                    if sample.name == f"octavo:{name}" and labels.items() <= sample.labels.items():
                        self._series[what, service.process.pid, str(sample.labels)] = sample.value

    def shown(self) -> dict[str, int]:
        """How often each thing happened that the run is meant to put to the test, at the least."""
        shown = {what: self.traffic.events[what] for what in self.events}
        for what in self.counters:
            shown[what] = round(sum(n for key, n in self._series.items() if key[0] == what))
        return shown | self.traffic.shown()

    # ---- Faults ----

    async def suffer(self, fault: str, target: str, chance: random.Random) -> None:
        """Inflict one fault and undo it."""
        if target in LINKS:
            await self._trouble_links(fault, self.links[target], chance)
        elif fault == "flush":
            with redis.Redis.from_url(self.redis.url) as connection:
                connection.flushall()
        elif fault == "freeze":
            service = chance.choice(self.targets[target])
            service.signal(signal.SIGSTOP)
            await asyncio.sleep(HEARTBEAT_SECONDS + 1)
            service.signal(signal.SIGCONT)
        elif fault == "break":
            await asyncio.to_thread(self._break, chance.choice([self.workers[0], self.workers[-1]]))
        elif target == "router":
            router = self.traffic.routers[-1]
            router.is_up, router.stops = False, router.stops + 1
            await asyncio.to_thread(_restart, self.routers[-1], fault)
            await router.clients.reconnect()
            router.is_up = True
        else:
            await asyncio.to_thread(_restart, self.targets[target][-1], fault)

    async def _trouble_links(self, fault: str, links: list[FaultyProxy], chance) -> None:
        """Some of those that are in use, for less or for more than a heartbeat's timeout."""
        before, busy = [each.carried for each in links], []
        async with asyncio.timeout(PATIENCE):
            while not busy:
                await asyncio.sleep(0.3)
                busy = [each for each, was in zip(links, before, strict=True) if each.carried > was]
        seconds = chance.uniform(0.25, 2) * HEARTBEAT_SECONDS
        chosen = chance.sample(busy, chance.randint(1, len(busy)))
        await asyncio.gather(*(getattr(each, fault)(seconds) for each in chosen))

    def _break(self, worker: Service) -> None:
        """It fails every request until it has been taken out, and is then mended."""
        wait_for(self.is_whole, "every replica")
        worker.signal(signal.SIGUSR1)
        wait_for(lambda: metric(self.routers[0], "replicas_ejected"), "an ejection")
        worker.signal(signal.SIGUSR1)
        wait_for(self.is_whole, "the mended replica's return")


def _restart(service: Service, fault: str) -> None:
    service.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
    if (status := service.wait()) and fault == "drain":
        raise AssertionError(f"drained, {service.log_path.stem} exited with {status}")
    service.start().ready()
