"""Only what runs a model needs the `worker` extra."""

from importlib.util import find_spec

from octavo_core.errors import StartupError


def require_worker_extra() -> None:
    for package in ("torch", "transformers", "safetensors"):
        if find_spec(package) is None:
            raise StartupError(
                f"Running a model needs {package}; install Octavo with its worker extra, "
                'as in `pip install ".[worker]"` in a clone.'
            )
