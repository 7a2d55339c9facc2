"""Finds a model's files, in a folder or on the Hugging Face hub."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm.auto import tqdm

from octavo_core.errors import StartupError

# Configs, the index of the weights and every form of tokenizer. Never code, never a pickle.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken")


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def fetch(model: str, revision: str | None, patterns: Sequence[str], *, progress: bool) -> Path:
    """The model's folder, after downloading those matching files that are not cached yet."""
    path = Path(model).expanduser()
    if model and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a very long name)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise StartupError(f"{model} is a file; give the folder that holds config.json.")
    try:
        # The hub's patterns match across slashes, and subfolders hold other formats.
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"],
            tqdm_class=None if progress else _NoBar,
        )
    except Exception as error:  # the hub's client lets those of its HTTP library through
        raise StartupError(_explain(error, model, revision)) from error
    return Path(folder)


def _explain(error: Exception, model: str, revision: str | None) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a model name like Qwen/Qwen3-0.6B."
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated: accept its terms at https://huggingface.co/{model}, then set "
            f"HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}; check --revision."
    # When nothing is cached, the hub's client wraps whatever kept it from asking.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403, 404):
            return (
                f"{model} is not a folder, and the hub offers no model of that name; check the "
                f"spelling, or set HF_TOKEN if it is private."
            )
        return f"The hub answered {status} when asked for {model}; try again, or give a folder."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Saving {model} failed ({error.strerror}); check the disk that HF_HOME names."
    kind = type(cause or error).__name__
    return (
        f"{model} is not fully cached and the hub cannot be reached ({kind}); check the "
        f"network and HF_HUB_OFFLINE, or give a folder."
    )
