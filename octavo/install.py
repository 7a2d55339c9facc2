"""Only what runs a model needs the `worker` extra."""

from importlib.util import find_spec

from octavo_core.errors import StartupError

# Torch alone proves nothing: many environments have it without the rest.
_PACKAGES = (
    *("torch", "transformers", "safetensors", "huggingface_hub"),
    *("gguf", "PIL", "regex", "tqdm", "xxhash"),
)


def require_worker_extra() -> None:
    for package in _PACKAGES:
        if find_spec(package) is None:
            raise StartupError(
                f"Running a model needs {package}; install Octavo with its worker extra, "
                'as in `pip install ".[worker]"` in a clone.'
            )
