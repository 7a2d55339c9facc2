"""The soak's fleet with KV that moves: tiers, pulls, splits and warm drains.

A tiny real model computes a prefix sooner than it could load one. So these workers are timed fakes
around the real KV connector. A block that comes back wrong fails the step that reads it.
"""

import os
import random
from typing import ClassVar

from tests.soak.fleet import FAULTS, Fleet, gauge
from tests.soak.traffic import Traffic, make_cases
from tests.support.services import Cluster, Service

CACHES = {"full": {}, "windowed": {"windows": "0,48"}, "recurrent": {"snapshot_blocks": 2}}
ROLES = "decode", "prefill", "both", "decode"
KINDS = {"chat": 20, "text": 15, "long": 55, "long n": 10}
SALTS = 12  # the documents then fill the pools several times, and fit on the disks
SIZES = {"num_blocks": 192, "host_blocks": 128, "disk_blocks": 1024, "max_num_seqs": 24}
# Pulls are slow enough for a fault to land in the middle of one, and still beat computing.
TIMES = {"step_seconds": 0.008, "token_seconds": 3e-4, "token_bytes": 1000, "link_rate": 2e7}


class KVFleet(Fleet):
    faults: ClassVar = [
        *FAULTS,
        *((fault, "prefill replica") for fault in ("kill", "freeze", "drain")),
        ("damage", "disk"),
    ]
    routing: ClassVar = {"split_min_tokens": 96}

    def __init__(self, cluster: Cluster, cache: str) -> None:
        self._disk = cluster.folder / "kv"
        self._options = SIZES | TIMES | CACHES[cache] | {"disk_path": self._disk}
        super().__init__(cluster)
        self.targets["prefill replica"] = [self.workers[ROLES.index("prefill")]]

    def _start_workers(self, cluster: Cluster, common: dict) -> list[Service]:
        options = self._options | common
        return [cluster.fake_worker(self.schedulers, role=role, **options) for role in ROLES]

    def make_traffic(self, cases: int, chance: random.Random) -> Traffic:
        addresses = self.router.grpc_address, self.router.http_url
        return Traffic(*addresses, make_cases(cases, chance, KINDS), SALTS)

    def shown(self, traffic: Traffic) -> dict[str, int]:
        events = {what: traffic.events[what] for what in ("restores", "pulls", "moves with KV")}
        splits = round(sum(gauge(self.router, "long_prompts", outcome="split")))
        return super().shown(traffic) | events | {"splits": splits}

    async def suffer(self, fault: str, target: str, pick: float) -> None:
        if fault == "damage":
            self._damage(random.Random(pick))
        else:
            await super().suffer(fault, target, pick)

    def _damage(self, chance: random.Random) -> None:
        """Overwrites about one word in a thousand of every store's blocks."""
        for path in self._disk.rglob("*.blocks"):
            with path.open("r+b", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                for _ in range(size // 8000):
                    os.pwrite(file.fileno(), chance.randbytes(8), chance.randrange(size - 8))
