"""Runs the module `WATCHED_MODULE` as a service that the soak can look into, and break.

SIGUSR2 writes a census to `WATCHED_FOLDER`: for each of Octavo's classes, how many objects live,
and how much each of their containers holds; and how much memory is in use. SIGUSR1 toggles a fake
fault in a worker, which then fails every request.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
from collections import Counter, deque
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from octavo_core.runtime.shared_limit import SharedLimit

PACKAGES = "router", "scheduler_svc", "gpu_worker", "kv_registry", "octavo_core"
# A router's caches would otherwise take some 100,000 requests to fill, and look like a leak.
CACHE_BYTES = 1 << 20
# And a scheduler's ring of plans, of some MiB for each replica, becomes resident only as it fills.
RING_PLANS = 512

RANK = "gpu_worker.multiproc.rank_main"

_frozen = []  # the collector no longer lists these
_seen = Counter()


@cache
def _is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in PACKAGES


def _ours() -> list:
    return [each for each in gc.get_objects() if _is_ours(type(each))]


def _freeze(freeze=gc.freeze) -> None:
    _frozen.extend(_ours())
    freeze()


def take_census() -> Counter[str]:
    gc.collect()
    census, heap = _seen.copy(), psutil.heap_info()
    # Resident memory also grows with the holes between these.
    census["KiB in use from malloc"] = (heap.heap_used + heap.mmap_used) // 1024
    census["Python's blocks in use"] = sys.getallocatedblocks()
    for each in (*_frozen, *_ours()):
        kind = type(each)
        census[kind.__name__] += 1
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        for name in (*slots, *getattr(each, "__dict__", ())):
            if isinstance(value := getattr(each, name, None), SharedLimit):
                census[f"{kind.__name__}.{name}"] += value.total
            elif isinstance(value, Counter):
                census[f"{kind.__name__}.{name}"] += value.total()
            elif isinstance(value, dict | list | set | deque):
                census[f"{kind.__name__}.{name}"] += len(value)
    return census


def _write_census(*_) -> None:
    path = Path(os.environ["WATCHED_FOLDER"], f"census-{os.getpid()}")
    path.write_text(json.dumps(take_census()))
    path.rename(path.with_suffix(".json"))


def _watch_steps() -> None:
    from gpu_worker.service.step_loop import StepLoop

    submit, is_broken = StepLoop.submit, False

    def toggle(*_):
        nonlocal is_broken
        is_broken = not is_broken

    def submit_watched(loop, plan, report):
        def fail(result):
            errors = dict.fromkeys(range(len(plan.rows)), "the soak has broken this replica")
            report(replace(result, errors=errors))

        _seen["multi-step plans"] += plan.steps > 1
        submit(loop, plan, fail if is_broken else report)

    StepLoop.submit = submit_watched
    signal.signal(signal.SIGUSR1, toggle)


def _watch_ranks() -> None:
    start = subprocess.Popen.__init__

    def start_watched(process, args, *more, **options):
        if RANK in args:
            args = [sys.executable, "-m", "tests.soak.watched", *args[args.index(RANK) :]]
        start(process, args, *more, **options)

    subprocess.Popen.__init__ = start_watched


def _shrink_caches() -> None:
    from router.images.cache import ExpansionCache
    from router.records import recorder

    ExpansionCache.__init__.__defaults__ = (CACHE_BYTES,)
    assert recorder.MAX_RECORD_BYTES > CACHE_BYTES
    recorder.MAX_RECORD_BYTES = CACHE_BYTES


def _shrink_rings() -> None:
    from scheduler_svc.stats.recorder import CAPACITY, Recorder

    assert Recorder.__init__.__defaults__ == (CAPACITY,)
    Recorder.__init__.__defaults__ = (RING_PLANS,)


if __name__ == "__main__":
    gc.freeze = _freeze
    signal.signal(signal.SIGUSR2, _write_census)
    if sys.argv[1] == "worker":
        _watch_steps()
        _watch_ranks()
    elif sys.argv[1] == "router":
        _shrink_caches()
    elif sys.argv[1] == "scheduler":
        _shrink_rings()
    module = sys.argv.pop(1) if sys.argv[1] == RANK else os.environ["WATCHED_MODULE"]
    runpy.run_module(module, run_name="__main__")
