"""Real service processes on free loopback ports. Keyword arguments become flags."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.fake_engine import smollm_bundle
from tests.support.fake_images import with_image_template
from tests.support.programs import ROOT, find_program

PATIENCE = 240  # seconds; only a failing test waits this long
OCTAVO = [sys.executable, "-P", "-m", "octavo"]
# Below the range that the kernel hands to outgoing connections, which could take a port first.
# Each of up to four pytest-xdist workers has every fourth one.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = count(10_000 + os.getpid() * 331 % 3_000 * 4 + _worker, 4)


def free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("unreachable")


def wait_for(condition, what="the condition", timeout=PATIENCE):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def run_octavo(*arguments):
    """The `octavo` command, to its end."""
    command = [*OCTAVO, *map(str, arguments)]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)


def as_flags(options):
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            for each in value if isinstance(value, list | tuple) else [value]:
                flags += [f"--{flag}", str(each)]
    return flags


def children(service, command=None):
    """Its descendants, or those that run this one of Octavo's commands."""
    found = []
    for child in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if command in (None, *child.cmdline()[-1:]) else []
    return found


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Service:
    """A process whose output goes to a file. `start` runs it again on the same ports."""

    def __init__(self, command, log_path, port, grpc_port=None, *, tls=False, env=None, cwd=ROOT):
        self.command, self.log_path, self.port, self.grpc_port = command, log_path, port, grpc_port
        self.http_url = f"http{'s' * tls}://127.0.0.1:{port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        self._env, self._cwd = os.environ | (env or {}), cwd
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._cwd,
            )
        return self

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def healthy(self):
        context = ssl._create_unverified_context() if self.http_url.startswith("https") else None
        with suppress(OSError):
            urllib.request.urlopen(f"{self.http_url}/health", timeout=5, context=context).close()
            return True
        return False

    def ready(self, needs=()):
        """Wait until it is healthy. A router is healthy once it knows of a replica.

        The wait fails at once if it, or a service that it `needs`, exits.
        """

        def up():
            for each in (self, *needs):
                assert each.process.poll() is None, f"{each.command} has exited:\n{each.log}"
            return self.healthy()

        wait_for(up, f"{self.command} to be healthy")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(PATIENCE)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


class Redis(Service):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def healthy(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=5):
            return True
        return False


class Cluster:
    """A context manager that starts services and kills them all at the end.

    Methods return at once, so that processes start side by side; call `.ready()` to wait.
    `schedulers` is one Service or a list of them.
    """

    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="octavo-test-")
        self.folder = Path(self._scratch.name)
        self.services = []

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for service in self.services:
            service.kill()
        if kind:
            print(self.logs())
        self._scratch.cleanup()

    def logs(self):
        return "".join(f"\n---- {s.log_path.stem}\n{s.log[-4000:]}" for s in self.services)

    def ready(self):
        running = [each for each in self.services if each.process.returncode is None]
        for service in running:
            service.ready(needs=running)
        return self

    def assert_no_traceback(self):
        for service in self.services:
            assert "Traceback" not in service.log, service.log

    def octavo(self, command, *words, **options):
        """For a command line whose exact words matter. The ports and the options follow them."""
        return self._start(command, [*OCTAVO, command, *map(str, words)], **options)

    def serve(self, model, **options):
        return self.octavo("serve", model, **options)

    def scheduler(self, program=OCTAVO, **options):
        return self._start("scheduler", [*program, "scheduler"], **options)

    def router(self, schedulers, program=OCTAVO, **options):
        return self._start("router", [*program, "router"], schedulers, **options)

    def worker(self, model, schedulers, program=OCTAVO, **options):
        return self._start("worker", [*program, "worker", str(model)], schedulers, **options)

    def fake_worker(self, schedulers, bundle=None, module="tests.support.fake_worker", **options):
        """See fake_worker.py for the options. The tokenizer is SmolLM2's; b"" gives none."""
        path = self.folder / f"bundle-{len(self.services)}"
        if bundle is None:
            bundle = smollm_bundle()
            bundle = with_image_template(bundle) if options.get("images") else bundle
        path.write_bytes(bundle)
        command = [sys.executable, "-m", module]
        return self._start("fake-worker", command, schedulers, bundle=path, **options)

    def redis(self, *arguments):
        port = free_port()
        command = [find_program("redis-server"), "--port", str(port), "--bind", "127.0.0.1"]
        command += ["--save", "", "--dir", str(self.folder), *arguments]
        self.services.append(Redis(command, self._log_path("redis"), port))
        return self.services[-1]

    def _start(self, name, command, schedulers=(), /, env=None, cwd=ROOT, **options):
        schedulers = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
        addresses = [getattr(each, "grpc_address", each) for each in schedulers]
        options = {"port": free_port(), "grpc_port": free_port()} | options
        command = command + as_flags(options | {"scheduler_address": addresses})
        ports, tls = (options["port"], options["grpc_port"]), "ssl_certfile" in options
        self.services.append(
            Service(command, self._log_path(name), *ports, tls=tls, env=env, cwd=cwd)
        )
        return self.services[-1]

    def _log_path(self, name):
        return self.folder / f"{name}-{len(self.services)}.log"
