"""New virtual environments outside the checkout, and what a user does in one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.deploy.tiny import NEW_TOKENS, PROMPT
from tests.support.programs import ROOT
from tests.support.services import Service, as_flags, free_port

# What only a worker should have.
HEAVY = ["torch", "triton", "transformers"]

SCRIPT = f"""\
import json, sys
from octavo import LLM, Client, SamplingParams

params = SamplingParams(temperature=0, max_tokens={NEW_TOKENS}, ignore_eos=True)
if sys.argv[1] == "client":
    parts = Client(sys.argv[2]).generate({PROMPT!r}, params).outputs
elif sys.argv[1] == "stream":
    parts = Client(sys.argv[2]).generate_stream({PROMPT!r}, params)
else:
    [result] = LLM(sys.argv[2], **json.loads(sys.argv[3])).generate([{PROMPT!r}], params)
    parts = result.outputs
print(json.dumps([token for part in parts for token in part.token_ids]))
"""


def run(*command, cwd, env=None):
    ran = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, f"{command} failed:\n{ran.stdout[-3000:]}{ran.stderr[-3000:]}"
    return ran.stdout


def copy_checkout(folder):
    """The files that a commit made now would hold."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


class Environment:
    """Commands run in `folder`, which is the user's own and holds their script."""

    def __init__(self, venv, folder):
        self.python, self.octavo, self.folder = venv / "bin/python", venv / "bin/octavo", folder
        folder.mkdir(exist_ok=True)
        (folder / "generate.py").write_text(SCRIPT)

    @classmethod
    def create(cls, parent):
        run(sys.executable, "-m", "venv", parent / "venv", cwd=parent)
        return cls(parent / "venv", parent / "work")

    def run(self, *arguments):
        return run(self.python, *arguments, cwd=self.folder, env=os.environ | {"PYTHONPATH": ""})

    def install(self, requirement, constraints=ROOT / "constraints.txt"):
        self.run("-m", "pip", "install", "--constraint", constraints, requirement)
        self.run("-m", "pip", "check")

    def versions(self):
        listed = json.loads(self.run("-m", "pip", "list", "--format", "json"))
        return {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}

    def heavy_packages(self):
        installed = self.versions()
        return [name for name in HEAVY if name in installed]

    def start(self, cluster, *arguments, **options):
        ports = {"port": free_port(), "grpc_port": free_port()}
        command = [self.octavo, *arguments, *as_flags(ports | options)]
        log = Path(cluster.folder, f"{arguments[0]}-{len(cluster.services)}.log")
        service = Service(command, log, *ports.values(), env={"PYTHONPATH": ""}, cwd=self.folder)
        cluster.services.append(service)
        return service

    def ask(self, server):
        return json.loads(self.run("generate.py", "client", server.grpc_address))

    def ask_offline(self, model, **settings):
        settings = json.dumps({"device": "cpu"} | settings)
        return json.loads(self.run("generate.py", "llm", model, settings))
