"""Write constraints.txt: the installed version of everything that Octavo and its extras need.

python scripts/write_constraints.py    # or `make constraints`
"""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

HEADER = "# The versions that Octavo is tested with. `make constraints` rewrites this file.\n"


def collect(name: str, extras: set[str], versions: dict[str, str]) -> None:
    for line in distribution(name).requires or ():
        needed = Requirement(line)
        if needed.marker and not any(needed.marker.evaluate({"extra": e}) for e in {"", *extras}):
            continue
        key = canonicalize_name(needed.name)
        if key not in versions or needed.extras:
            # Without the local part, so that torch's CPU and CUDA builds both qualify.
            versions[key] = Version(distribution(key).version).public
            collect(key, needed.extras, versions)


if __name__ == "__main__":
    found: dict[str, str] = {}
    collect("octavo", {"worker", "dev"}, found)
    pins = "".join(f"{name}=={version}\n" for name, version in sorted(found.items()))
    (Path(__file__).resolve().parent.parent / "constraints.txt").write_text(HEADER + pins)
