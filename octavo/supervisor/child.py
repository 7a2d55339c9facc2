"""One supervised process. It cannot outlive its supervisor, even one that is killed outright."""

import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from threading import Thread

_SUPERVISED = "OCTAVO_SUPERVISED"
_MAX_BACKOFF_SECONDS = 30.0
# No service multiplies matrices in NumPy, whose threads would spin while the others start.
# On Arm, PyTorch uses the same library.
_DEFAULTS = {"OPENBLAS_NUM_THREADS": "1"} if platform.machine() == "x86_64" else {}


class Child:
    def __init__(self, command: str, variables: Mapping[str, str]) -> None:
        self.command = command
        # Settings go by the environment, which keeps secrets out of the list of processes.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OCTAVO_", "VLLM_"))}
        self._environment = {**_DEFAULTS, **inherited, **variables, _SUPERVISED: "1"}
        self._backoff = 0.0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        # -P keeps the working directory, and any router.py in it, off the import path. In a
        # session of its own, the child is spared the terminal's Ctrl-C and stopped in turn.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "octavo", self.command],
            env=self._environment,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._started = time.monotonic()
        self.hang: str | None = None  # why it was taken for hung

    def restart(self) -> str | None:
        """Restart it if it has ended, ever later if it keeps ending. Says so once each time."""
        now = time.monotonic()
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            self._start()
        elif self._restart_at is None and self.process.poll() is not None:
            self.kill()
            steady = now - self._started > 2 * _MAX_BACKOFF_SECONDS
            self._backoff = 0.5 if steady else min(2 * self._backoff or 0.5, _MAX_BACKOFF_SECONDS)
            self._restart_at = now + self._backoff
            return f"The {self.command} {self.exit_reason()}; restarting it in {self._backoff:g} s"
        return None

    def kill_as_hung(self, reason: str) -> None:
        """`restart` then deals with it as with any that has ended."""
        self.hang = reason
        self.process.kill()

    def exit_reason(self) -> str:
        status = self.process.returncode
        if self.hang:
            return f"{self.hang}, and was killed"
        if status == -signal.SIGKILL:
            return "was killed, as happens when memory runs out"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def kill(self) -> None:
        """End it and any ranks that it started. The caller waits for `process`."""
        if self.process.stdin and not self.process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()


def die_with_supervisor() -> None:
    """In a child: exit when standard input closes, as it does however the supervisor ends."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_SUPERVISED, None):
        Thread(target=watch, name="supervisor", daemon=True).start()
