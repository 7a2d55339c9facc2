"""The processes under test, the faults that befall them, and their vital signs."""

import asyncio
import json
import random
import signal
from typing import ClassVar, NamedTuple

import httpx2
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from tests.soak.traffic import KEYS, Traffic, make_cases
from tests.support.checkpoints import write_checkpoint
from tests.support.services import Cluster, Service, wait_for
from tests.support.texts import write_sentencepiece

HEARTBEAT_SECONDS = 2
FAULTS = [
    *(("kill", target) for target in ("worker", "scheduler", "redis")),
    *(("freeze", target) for target in ("worker", "scheduler", "redis")),
    ("drain", "worker"),
    ("drain", "scheduler"),
    ("flush", "redis"),
]


class Vitals(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int


class Fleet:
    """Redis, a router, two schedulers and two real workers on a tiny random model.

    The first scheduler and the first worker are only ever frozen, so that they, like the router,
    live long enough to show a leak.
    """

    faults = FAULTS
    routing: ClassVar = {}

    def __init__(self, cluster: Cluster) -> None:
        common = {"heartbeat_timeout": HEARTBEAT_SECONDS, "drain_timeout": 0.2}
        self.redis = cluster.redis()
        registry = {"redis_url": self.redis.url}
        self.schedulers = [
            cluster.scheduler(scheduling_policy="priority", **registry, **common) for _ in range(2)
        ]
        keys = [{"name": key[3:], "key": key, "weight": 1 + i} for i, key in enumerate(KEYS)]
        (keys_file := cluster.folder / "keys.json").write_text(json.dumps({"keys": keys}))
        routing = {"api_keys_file": keys_file} | self.routing | registry
        self.router = cluster.router(self.schedulers, **routing, **common)
        self.workers = self._start_workers(cluster, common)
        self.targets = {"worker": self.workers, "scheduler": self.schedulers, "redis": [self.redis]}
        cluster.ready()

    def _start_workers(self, cluster: Cluster, common: dict) -> list[Service]:
        folder = cluster.folder / "model"
        folder.mkdir()
        sizes = {"vocab_size": 320, "num_hidden_layers": 1, "max_position_embeddings": 1024}
        write_checkpoint(write_sentencepiece(folder), eos_token_id=2, **sizes)
        limits = {"num_gpu_blocks_override": 64, "max_num_seqs": 64, "device": "cpu"}
        options = {"env": {"OMP_NUM_THREADS": "1"}} | limits | common
        return [cluster.worker(folder, self.schedulers, **options) for _ in range(2)]

    def make_traffic(self, cases: int, chance: random.Random) -> Traffic:
        return Traffic(self.router.grpc_address, self.router.http_url, make_cases(cases, chance))

    def shown(self, traffic: Traffic) -> dict[str, int]:
        """How often each thing happened that the run is meant to put to the test."""
        return {what: traffic.events[what] for what in ("migrations", "preemptions")}

    async def suffer(self, fault: str, target: str, pick: float) -> None:
        """Inflict one fault and undo it. `pick`, from 0 to 1, chooses among those it may befall."""
        group = self.targets[target]
        if fault == "flush":
            with redis.Redis.from_url(self.redis.url) as connection:
                connection.flushall()
        elif fault == "freeze":
            service = group[int(pick * len(group))]
            service.signal(signal.SIGSTOP)
            await asyncio.sleep(HEARTBEAT_SECONDS + 1)
            service.signal(signal.SIGCONT)
        else:
            service = group[-1]
            service.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            status = await asyncio.to_thread(service.wait)
            if fault == "drain" and status != 0:
                raise AssertionError(f"a drained {target} exited with {status}:\n{service.log}")
            await asyncio.to_thread(service.start().ready)

    def vitals(self) -> dict[str, Vitals]:
        def of(service: Service) -> Vitals:
            process = psutil.Process(service.process.pid)
            megabytes = round(process.memory_info().rss / 2**20, 1)
            return Vitals(megabytes, process.num_threads(), process.num_fds())

        witnesses = self.router, self.schedulers[0], self.workers[0]
        return dict(zip(("router", "scheduler", "worker"), map(of, witnesses), strict=True))

    def wait_until_idle(self) -> None:
        """All replicas are attached, no request is held anywhere, and every block is free."""

        def idle() -> bool:
            usage = [v for each in self.schedulers for v in gauge(each, "kv_cache_usage_perc")]
            waiting = [v for each in self.schedulers for v in gauge(each, "num_requests_waiting")]
            none = [0] * len(self.workers)
            return usage == waiting == none and gauge(self.router, "open_requests") == [0]

        wait_for(idle, "every block to be free")


def gauge(service: Service, name: str, **labels: str) -> list[float]:
    text = httpx2.get(f"{service.http_url}/metrics", timeout=60).text
    families = text_string_to_metric_families(text)
    samples = [s for each in families if each.name == f"octavo:{name}" for s in each.samples]
    return [sample.value for sample in samples if sample.labels.items() >= labels.items()]
