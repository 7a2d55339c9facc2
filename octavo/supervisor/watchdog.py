"""Tells a hung child from a slow one.

Silence alone proves nothing: a load, a compilation or a busy machine can keep a process from
answering for minutes. So the time that it is silent is sorted by what the kernel says it was doing.

- Frozen: it is stopped, or has loaded and is asleep in every thread.
- Stalled: it has loaded and computes, or is loading and asleep. This may last --step-timeout more.
- Neither, and so without limit: it is loading and computes, or it waits for a core or a disk.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Event, Thread

import psutil

from octavo.supervisor.child import Child
from octavo_core.settings.service import ServiceSettings

# Takes a path and a timeout. Gives the status, 0 if the connection failed, or None on the timeout.
Probe = Callable[[str, float], int | None]

FROZEN_HEARTBEATS = 6
SAMPLE_SECONDS = 0.5
# Of a core. Threads that only wait for the interpreter's lock or answer pings take less.
_IDLE_SHARE = 0.1
_MAX_SAMPLE_SECONDS = 1.0  # beyond that, the supervisor itself stood still


@dataclass
class _Silence:
    """Of one process, since it last answered."""

    process: subprocess.Popen[bytes]
    listening: bool = False  # until then it is starting, and cannot answer
    loaded: bool = False
    frozen_seconds: float = 0.0
    stalled_seconds: float = 0.0
    cpu_seconds: float = 0.0  # at the last sample


class Watchdog:
    """Probes one child from a thread. Call `check` often: it kills the child if that has hung."""

    def __init__(self, child: Child, probe: Probe, service: ServiceSettings) -> None:
        self._child, self._probe = child, probe
        self._most_frozen = FROZEN_HEARTBEATS * service.heartbeat_timeout
        self._most_stalled = self._most_frozen + service.step_timeout
        self._silence = _Silence(child.process)
        self._sampled_at = time.monotonic()
        self._closed = Event()
        Thread(target=self._keep_probing, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def check(self) -> None:
        child, now = self._child, time.monotonic()
        if (elapsed := now - self._sampled_at) < SAMPLE_SECONDS or child.process.poll() is not None:
            return
        self._sampled_at = now
        if self._silence.process is not child.process:
            self._silence = _Silence(child.process)
            return
        with suppress(psutil.Error):  # it has just ended
            _sample(self._silence, min(elapsed, _MAX_SAMPLE_SECONDS))
        if self._silence.frozen_seconds >= self._most_frozen:
            child.kill_as_hung(f"has not answered for {self._most_frozen:g} s")
        elif self._silence.stalled_seconds >= self._most_stalled:
            child.kill_as_hung(f"has not answered for {self._most_stalled:g} s")

    def _keep_probing(self) -> None:
        while not self._closed.wait(2 * SAMPLE_SECONDS):
            silence = self._silence
            silence.listening = True  # unless the connection fails, which it does at once
            status = self._probe("/health/live", self._most_stalled)
            silence.listening = status != 0
            if status == 200:
                silence.frozen_seconds = silence.stalled_seconds = 0.0
                silence.loaded = silence.loaded or self._has_loaded()

    def _has_loaded(self) -> bool:
        return self._child.command != "worker" or self._probe("/health", SAMPLE_SECONDS) == 200


def _sample(silence: _Silence, elapsed: float) -> None:
    process = psutil.Process(silence.process.pid)
    cpu_seconds = sum(process.cpu_times()[:2])
    computed, silence.cpu_seconds = cpu_seconds - silence.cpu_seconds, cpu_seconds
    if process.status() == psutil.STATUS_STOPPED:
        silence.frozen_seconds += elapsed
    elif not silence.listening:
        return
    elif computed >= _IDLE_SHARE * elapsed or _wants_to_run(process):
        if silence.loaded:
            silence.stalled_seconds += min(computed, elapsed)
    elif silence.loaded:
        silence.frozen_seconds += elapsed
    else:
        silence.stalled_seconds += elapsed


def _wants_to_run(process: psutil.Process) -> bool:
    # Only Linux gives the state of each thread, under its id.
    ids = [each.id for each in process.threads()] if sys.platform == "linux" else [process.pid]
    for thread_id in ids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(thread_id).status() in (
                psutil.STATUS_RUNNING,
                psutil.STATUS_DISK_SLEEP,
            ):
                return True
    return False
