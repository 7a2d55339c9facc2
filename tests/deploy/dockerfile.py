"""Reads deploy/Dockerfile, as far as it takes to run its commands without a Docker engine."""

import json
import re
import shlex
from dataclasses import dataclass, field

from tests.support.programs import ROOT


@dataclass
class Image:
    env: dict = field(default_factory=dict)
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)
    user: str = "root"


def instructions(target):
    """The (keyword, argument) pairs that make a stage, those of its parents first."""
    text = (ROOT / "deploy/Dockerfile").read_text()
    text = re.sub(r"^#.*\n", "", text, flags=re.MULTILINE).replace("\\\n", "")
    stages, current = {}, []
    for line in filter(None, text.splitlines()):
        keyword, argument = line.split(maxsplit=1)
        if keyword == "FROM":
            parent, _, name = argument.split()
            stages[name] = current = list(stages.get(parent, ()))
        else:
            current.append((keyword, argument))
    return stages[target]


def variables(argument):
    return dict(word.split("=", 1) for word in shlex.split(argument))


def image(target):
    found = Image()
    for keyword, argument in instructions(target):
        if keyword == "ENV":
            found.env |= variables(argument)
        elif keyword in ("ENTRYPOINT", "CMD"):
            setattr(found, keyword.lower(), json.loads(argument))
        elif keyword == "USER":
            found.user = argument
    return found
