"""Where the worker keeps what it could work out again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    # Unlike Path.home(), expanduser does not raise for a user who has no home.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "octavo")
