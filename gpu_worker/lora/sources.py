"""Finds an adapter's files: in a folder, or on the Hugging Face hub as OWNER/REPO[@REVISION].

A path that comes with a call at run time must lie in a place that --allowed-lora-sources names.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_worker.checkpoint import hub
from octavo_core.errors import StartupError
from octavo_core.protocol.adapters import AdapterFault
from octavo_core.settings.lora_modules import HUB_PREFIX, parse_lora_modules
from octavo_core.settings.worker import WorkerSettings

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first that is there

_PART = r"\w[\w.-]*"
_ON_HUB = re.compile(rf"({_PART}/{_PART})(?:@({_PART}(?:/{_PART})*))?", re.ASCII)


class SourceError(StartupError):
    def __init__(self, fault: AdapterFault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Source(NamedTuple):
    folder: Path
    path: str  # by which another replica finds the same files


def locate(path: str, settings: WorkerSettings, *, trusted: bool) -> Source:
    """Downloads the files if need be. A `trusted` path is the operator's, and may be anywhere."""
    allowed = settings.allowed_lora_sources
    if (match := _ON_HUB.fullmatch(path)) and not os.path.lexists(match[1]):
        repository, revision = match.groups()
        if trusted or _allows_repository(allowed, repository):
            folder = _download(repository, revision, settings.download_dir)
            return Source(folder, f"{repository}@{folder.name}")
    # Before any look at the files, so that a refusal does not tell what is there.
    folder = _resolved(path)
    if not trusted:
        _require_allowed(allowed, folder, path)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a very long name)
        raise SourceError(AdapterFault.NOT_FOUND, f"{path} is not a folder.")
    for name in (CONFIG_FILE, *WEIGHT_FILES):
        if not trusted:
            _require_allowed(allowed, _resolved(folder / name), f"{path}/{name}")
        if os.path.exists(folder / name) and not os.path.isfile(folder / name):  # noqa: PTH110, PTH113
            raise SourceError(AdapterFault.INVALID, f"{path}/{name} is not a plain file.")
    return Source(folder, path)


def locate_modules(settings: WorkerSettings) -> list[Path]:
    """The folders of --lora-modules."""
    folders = []
    for name, path in parse_lora_modules(settings.lora_modules).items():
        try:
            folders.append(locate(path, settings, trusted=True).folder)
        except SourceError as error:
            raise StartupError(f"--lora-modules {name}: {error}") from None
    return folders


def _resolved(path: str | Path) -> Path:
    """With every symbolic link and `..` followed."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (it never raises)


def _require_allowed(allowed: Sequence[str], resolved: Path, shown: str) -> None:
    folders = [_resolved(each) for each in allowed if not each.startswith(HUB_PREFIX)]
    if not any(map(resolved.is_relative_to, folders)):
        reason = "leads outside the workers'" if allowed else "cannot be loaded without"
        raise SourceError(AdapterFault.NOT_ALLOWED, f"{shown} {reason} --allowed-lora-sources.")


def _allows_repository(allowed: Sequence[str], repository: str) -> bool:
    names = (repository, repository.partition("/")[0])
    return any(each.lower() == HUB_PREFIX + name.lower() for each in allowed for name in names)


def _download(repository: str, revision: str | None, cache: str | None) -> Path:
    """The folder of a commit in the hub's cache, which is named after it."""

    def first_found(folder: Path) -> list[str]:
        found = (name for name in WEIGHT_FILES if (folder / name).is_file())
        return [CONFIG_FILE, next(found, WEIGHT_FILES[0])]

    try:
        folder = hub.fetch(repository, revision, first_found, cache)
        if (folder / CONFIG_FILE).is_file() and not (folder / first_found(folder)[1]).is_file():
            hub.fetch(repository, folder.name, lambda _: WEIGHT_FILES[1:], cache)
    except StartupError as error:
        reason = str(error).replace("; check --revision", "")
        raise SourceError(AdapterFault.NOT_FOUND, reason) from None
    return folder
