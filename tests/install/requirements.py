"""What pyproject.toml allows, and what constraints.txt says is tested."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.programs import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def declared():
    """The requirements of everything that a user may install, by name."""
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    requirements = map(Requirement, project["dependencies"] + extras["worker"] + extras["plot"])
    return {requirement.name: requirement for requirement in requirements}


def oldest(requirement):
    [bound] = (each.version for each in requirement.specifier if each.operator == ">=")
    return Version(bound)


def pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    return {name: Version(version) for name, version in pairs}
