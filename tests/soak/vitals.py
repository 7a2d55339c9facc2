"""What the processes of a fleet hold, and how large they are."""

import json
import re
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tests.soak.watched import RANK
from tests.support.scraping import get
from tests.support.services import Service, wait_for

# Each is 0 in an idle fleet.
GAUGES = [
    "open_requests",
    "num_requests_running",
    "num_requests_waiting",
    "num_requests_loading",
    "kv_cache_usage_perc",
    "lora_slot_usage_perc",
    "lora_requests_waiting",
    "image_memory_bytes",
]
# So are these, which no metric shows. They are named as in the census of watched.py.
HOLDERS = {
    "requests": "Placement SchedulerClient._open RouterStream.placements Planner._requests",
    "key shares": "SharedLimit._held FairQueue._keys QueueLimits._choices UsageCounter._swept",
    "replies": "ReplyMemory.replies ReplyMemory.left_behind Waker._streams",
    "bodies": "Admission.bodies Uploads._open",
    "grammars": "GrammarGate._calls GrammarGate._busy Matchers._by_id GrammarMasks._constraints",
    "loads": "Prefetches.by_state Transfers._under_way Queries._asked RankConnector._loads "
    "Staging._staged Staging._fillings Links._in_use _Senders._starts",
    "splits": "PrefillLeg",
    "adapters": "AdapterSlots.requests AdapterSlots._parked Replica._adapter_calls",
    "images": "RouterStream.images ImageGate._tasks EncoderScheduler._unread EncoderCache._open "
    "Expander._calls Expander._abandoned PixelStore._coming ImageEncoder._images",
    "pooling": "PoolingPlacement PooledRequests.finishing",
}
HOLDERS = {what: names.split() for what, names in HOLDERS.items()}


class Vitals(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int
    children: int


def vitals_of(service: Service) -> dict[str, Vitals]:
    """Of its process, and of each rank and helper under that."""
    name, top, found = service.log_path.stem, psutil.Process(service.process.pid), {}
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):  # a helper may end
            program = re.search(r"[\w.]*_main|gpu_worker[\w.]*|$", " ".join(process.cmdline()))[0]
            found[name if process is top else f"{name} {program} {process.pid}"] = Vitals(
                round(process.memory_info().rss / 2**20, 1),
                process.num_threads(),
                process.num_fds(),
                len(process.children()),
            )
    return found


def census_of(services: list[Service]) -> list[Counter[str]]:
    """A worker's includes its ranks."""
    paths = [[_ask_census(process, each) for process in _with_ranks(each)] for each in services]
    wait_for(lambda: all(path.exists() for own in paths for path in own), "a census")
    censuses = [Counter[str]() for _ in services]
    for census, own in zip(censuses, paths, strict=True):
        for path in own:
            census.update(json.loads(path.read_text()))
    return censuses


def _with_ranks(service: Service) -> list[psutil.Process]:
    found = [top := psutil.Process(service.process.pid)]
    for child in top.children():
        with suppress(psutil.NoSuchProcess):  # a helper may end
            found += [child] if RANK in child.cmdline() else []
    return found


def _ask_census(process: psutil.Process, service: Service) -> Path:
    path = service.log_path.with_name(f"census-{process.pid}.json")
    path.unlink(missing_ok=True)
    process.send_signal(signal.SIGUSR2)
    return path


def samples_of(service: Service) -> list[Sample]:
    families = text_string_to_metric_families(get(service, "/metrics").text)
    return [sample for family in families for sample in family.samples]


def held_by(services: list[Service]) -> dict[str, float]:
    """Whatever of `GAUGES` and `HOLDERS` is not 0."""
    held = {}
    for service, census in zip(services, census_of(services), strict=True):
        levels = Counter({name: census[name] for names in HOLDERS.values() for name in names})
        for sample in samples_of(service):
            if (name := sample.name.removeprefix("octavo:")) in GAUGES:
                levels[name] += sample.value
        held |= {f"{name} in {service.log_path.stem}": n for name, n in levels.items() if n}
    return held
