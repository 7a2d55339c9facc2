"""The soak's fleet with KV that moves: tiers, pulls, splits and warm drains.

A tiny real model computes a prefix sooner than it could load one. So these workers are timed fakes
around the real KV connector. A block that comes back wrong fails the step that reads it.
"""

import os
import random
from typing import ClassVar

from tests.soak.cases import Mix
from tests.soak.fleet import COMMON, FAULTS, MODEL, WATCHED, Fleet
from tests.support.services import Cluster, Service

CACHES = {"full": {}, "windowed": {"windows": "0,48"}, "recurrent": {"snapshot_blocks": 2}}
ROLES = "decode", "prefill", "both", "decode"
SIZES = {"num_blocks": 192, "host_blocks": 128, "disk_blocks": 1024, "max_num_seqs": 24}
# Pulls are slow enough for a fault to land in the middle of one, and still beat computing.
TIMES = {"step_seconds": 0.008, "token_seconds": 3e-4, "token_bytes": 1000, "link_rate": 2e7}


class KVFleet(Fleet):
    faults: ClassVar = [
        *FAULTS,
        *((fault, "prefill replica") for fault in ("kill", "freeze", "drain")),
        ("damage", "disk"),
    ]
    mix = Mix({"chat": 20, "text": 15, "long": 55, "long n": 10}, {MODEL: 1})
    salts = 12  # the documents then fill the pools several times, and fit on the disks
    routing: ClassVar = {"split_min_tokens": 96}
    events: ClassVar = [*Fleet.events, "restores", "pulls", "moves with KV"]
    counters: ClassVar = {
        "splits": ("long_prompts_total", {"outcome": "split"}),
        "damaged blocks": ("kv_disk_damaged_blocks_total", {}),
    }
    holders: ClassVar = ["requests", "loads", "splits"]

    def __init__(self, cluster: Cluster, cache: str) -> None:
        self._disk = cluster.folder / "kv"
        self._options = SIZES | TIMES | CACHES[cache] | {"disk_path": self._disk, "name": MODEL}
        super().__init__(cluster)
        self.targets["prefill replica"] = [self.workers[ROLES.index("prefill")]]

    def _start_workers(self) -> list[Service]:
        env = self._watched("tests.support.fake_worker")["env"]
        options = self._options | COMMON | {"module": WATCHED, "env": env}
        start, dial = self.cluster.fake_worker, "scheduler-worker"
        return [start(self._dial(dial), role=role, **self._peering(), **options) for role in ROLES]

    async def suffer(self, fault: str, target: str, chance: random.Random) -> None:
        if fault == "damage":
            self._damage(chance)
        else:
            await super().suffer(fault, target, chance)

    def _damage(self, chance: random.Random) -> None:
        """Overwrites about one word in a thousand of every store's blocks."""
        for path in self._disk.rglob("*.blocks"):
            with path.open("r+b", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                for _ in range(size // 8000):
                    os.pwrite(file.fileno(), chance.randbytes(8), chance.randrange(size - 8))
