"""Real processes that sleep, spin or are stopped, behind a fake probe."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from octavo.supervisor import watchdog
from tests.support.services import wait_for

ASLEEP, SPINNING = ["sleep", "600"], ["sh", "-c", "while :; do :; done"]
LIMITS = SimpleNamespace(heartbeat_timeout=0.05, step_timeout=0.1)
FROZEN, STALLED = "has not answered for 0.3 s", "has not answered for 0.4 s"


class FakeWorker:
    """It answers `status` to every probe, or /health with 503 while it loads."""

    command, hang = "worker", None

    def __init__(self, process, loaded):
        self.process, self.status, self.answers, self._loaded = process, 200, 0, loaded

    def probe(self, path, _):
        self.answers += 1
        return 503 if path == "/health" and not self._loaded else self.status

    def kill_as_hung(self, reason):
        self.hang = reason


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(watchdog, "SAMPLE_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "_MAX_SAMPLE_SECONDS", 0.05)
    with ExitStack() as stack:

        def start(command, loaded, then):
            child = FakeWorker(stack.enter_context(subprocess.Popen(command)), loaded)
            stack.callback(child.process.kill)
            watcher = stack.enter_context(closing(watchdog.Watchdog(child, child.probe, LIMITS)))
            wait_for(lambda: child.answers > 2)
            child.status, before = then, child.answers
            wait_for(lambda: child.answers > before + 2)
            return child, watcher

        yield start


def verdict(child, watcher, checks=None):
    """Why it was killed; with `checks`, None if it has survived so many, which pass both limits."""
    if checks is None:
        return wait_for(lambda: watcher.check() or child.hang)
    for _ in range(checks):
        time.sleep(0.05)
        watcher.check()
    return child.hang


@pytest.mark.parametrize(
    ("command", "loaded", "status", "reason"),
    [
        (ASLEEP, True, None, FROZEN),
        (ASLEEP, True, 503, FROZEN),
        (SPINNING, True, None, STALLED),
        (ASLEEP, False, None, STALLED),
    ],
)
def test_silent_child_is_killed(start, command, loaded, status, reason):
    assert verdict(*start(command, loaded, status)) == reason


def test_child_that_is_stopped_before_it_listens_is_killed(start):
    child, watcher = start(SPINNING, False, 0)
    child.process.send_signal(signal.SIGSTOP)
    assert verdict(child, watcher) == FROZEN


@pytest.mark.parametrize(
    ("command", "loaded", "status"),
    [(SPINNING, False, None), (ASLEEP, False, 0)],
    ids=["loads", "starts"],
)
def test_slow_start_is_no_hang(start, command, loaded, status):
    assert verdict(*start(command, loaded, status), checks=16) is None


def test_child_that_waits_for_a_core_is_not_hung(start):
    (child, watcher), (rival, _) = start(SPINNING, True, None), start(SPINNING, True, 200)
    core = [min(os.sched_getaffinity(0))]
    for each in (child, rival):
        psutil.Process(each.process.pid).cpu_affinity(core)
    psutil.Process(child.process.pid).nice(19)
    watcher._silence.cpu_seconds = sum(psutil.Process(child.process.pid).cpu_times()[:2])
    assert verdict(child, watcher, checks=16) is None
