"""Release 0.1.0, from the repository's history. A shallow clone lacks it, so its tests are slow."""

import subprocess

from tests.support.programs import ROOT

COMMIT = "2cfa70c"


def unpack_release(folder, *paths):
    """Returns the options with which a `Cluster` starts one of its services."""
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}
