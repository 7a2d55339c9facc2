"""A fake container engine: runs containers' own commands and probes as processes.

Only what an engine provides is replaced. Each container gets a loopback address of its own, names
become those addresses, each port number becomes a free one everywhere, mounts become folders, and
the image's environment is the one that runs the tests. So two files that disagree on a name, a
port, a path or a secret fail here as they would there.
"""

import http.client
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.programs import find_program
from tests.support.services import Service, free_port, wait_for

PORT = re.compile(r"(?:^|(?<=:))(?:6379|800\d|5005\d|29500|29600)$")


@dataclass(kw_only=True)
class Container:
    service: str
    names: list  # that resolve to it
    command: list
    env: dict
    probes: dict  # by kind: a command, or an httpGet with its port as a number
    files: dict = field(default_factory=dict)  # mount path -> {name: content}


class Engine:
    def __init__(self, cluster, containers, models):
        """`models` maps a name on the hub to the folder that stands for it."""
        self._cluster, self._models = cluster, models
        self._ports = defaultdict(free_port)
        self._containers = {f"127.0.0.{n}": each for n, each in enumerate(containers, start=2)}
        self.processes = {}

    def hosts(self, service=None):
        return [host for host, each in self._containers.items() if service in (None, each.service)]

    def address(self, host, port):
        return f"{host}:{self._ports[int(port)]}"

    def start(self, *hosts):
        for host in hosts:
            container = self._containers[host]
            for path, files in container.files.items():
                self.update_secret(host, path, files)
            log = self._cluster.folder / f"{container.service}-{host}.log"
            command = self._command(host, container.command)
            self.processes[host] = Service(command, log, None, cwd=self._cluster.folder)
            self._cluster.services.append(self.processes[host])

    def update_secret(self, host, path, files):
        """As the kubelet does: each file is a link through `..data`, which it swaps."""
        folder = Path(self._translate(host, path))
        folder.mkdir(parents=True, exist_ok=True)
        version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
        for name, content in files.items():
            (version / name).write_text(content)
            with suppress(FileExistsError):
                (folder / name).symlink_to(f"..data/{name}")
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")

    def probe(self, host, kind):
        probe = self._containers[host].probes[kind]
        if isinstance(probe, list):
            ran = subprocess.run(self._command(host, probe), capture_output=True, timeout=60)
            return ran.returncode == 0
        address = self.address(host, probe["port"])
        if probe["scheme"] == "HTTPS":  # the kubelet checks no certificate
            context = ssl._create_unverified_context()
            connection = http.client.HTTPSConnection(address, timeout=60, context=context)
        else:
            connection = http.client.HTTPConnection(address, timeout=60)
        with closing(connection), suppress(OSError):
            connection.request("GET", probe["path"])
            return 200 <= connection.getresponse().status < 400
        return False

    def wait(self, *hosts, kinds=None):
        """Until these containers pass their probes, of these kinds or of all."""

        def passes(host, kind):
            for each in self.processes.values():
                assert each.process.poll() is None, f"{each.log_path.stem} has exited"
            return self.probe(host, kind)

        for host in hosts:
            for kind in kinds or self._containers[host].probes:
                wait_for(lambda h=host, k=kind: passes(h, k), f"the {kind} probe of {host}")

    def stop(self, *hosts):
        """Send them all SIGTERM, and return their exit statuses."""
        stopping = [self.processes.pop(host) for host in hosts]
        for each in stopping:
            each.signal(signal.SIGTERM)
        return [each.wait() for each in stopping]

    def _command(self, host, command):
        env = {key: self._translate(host, text) for key, text in self._containers[host].env.items()}
        programs = [Path(sys.executable).parent, Path(find_program("redis-server")).parent]
        env |= {"PATH": os.pathsep.join(map(str, programs)), "HOME": self._cluster.folder}
        assignments = [f"{key}={text}" for key, text in env.items()]
        return ["env", "-i", *assignments, *(self._translate(host, word) for word in command)]

    def _translate(self, host, text):
        if text in self._models:
            return str(self._models[text])
        if any(text.startswith(path) for path in self._containers[host].files):
            return str(self._cluster.folder / host) + text
        text = PORT.sub(lambda port: str(self._ports[int(port[0])]), text)
        text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", host, text)
        # NAME:PORT, alone or ending a URL, or a name with dots. Several hosts make a list.
        if found := re.fullmatch(r"(.*@|)([a-z][-a-z0-9.]*)(:\d+|(?<=\.local))", text):
            before, name, port = found.groups()
            hosts = [host for host, each in self._containers.items() if name in each.names]
            assert hosts, f"{name} would not resolve"
            return " ".join(f"{before}{host}{port}" for host in hosts)
        return text
