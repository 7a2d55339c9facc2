"""The Compose files as Compose itself reads them."""

import json
import os
import subprocess

from tests.deploy.containers import Container
from tests.deploy.dockerfile import image
from tests.support.programs import ROOT, find_program


def configure(*overrides, **variables):
    """With no variables but these: none from the shell, and none from a developer's .env."""
    command = [find_program("docker-compose"), "--env-file", os.devnull]
    for name in ("docker-compose.yml", *overrides):
        command += ["--file", ROOT / name]
    ran = subprocess.run(
        [*command, "config", "--format", "json"],
        env={"HOME": os.environ["HOME"]} | variables,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    return json.loads(ran.stdout)["services"]


def containers(services):
    return [
        _container(name, service)
        for name, service in services.items()
        for _ in range(service.get("deploy", {}).get("replicas", 1))
    ]


def _container(name, service):
    command, env = service["command"], service["environment"]
    if "build" in service:
        built = image(service["build"]["target"])
        command, env = built.entrypoint + command, built.env | env
    form, *check = service["healthcheck"]["test"]
    assert form == "CMD"
    return Container(
        service=name,
        names=[name],
        command=command,
        env=env,
        probes={"health": check},
        files={volume["target"]: {} for volume in service.get("volumes", ())},
    )
