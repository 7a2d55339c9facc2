"""Finds a model's files, in a folder, on the Hugging Face hub or in the hub's cache."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.file_download import repo_folder_name
from tqdm.auto import tqdm

from octavo_core.errors import StartupError
from octavo_core.text.kimi_tokenizer import RANKS_FILE
from octavo_core.text.tokenizer import VOCABULARY_FILES

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "config.json",  # it may name the tokenizer's class
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
POOLING_FILES = (  # sentence-transformers numbers the folders of its modules
    "modules.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    "[0-9]*_Dense*/model.safetensors",
)
# All that is read besides the weights. Never code, never a pickle.
SMALL_FILES = (*TOKENIZER_FILES, *POOLING_FILES, "*_config.json", "model.safetensors.index.json")
ANSWER_SECONDS = 5.0  # that the hub gets when the cache could serve without it
_COMMIT = re.compile("[0-9a-f]{40}")

# Given a folder that holds the small files, names the other files that are needed.
Needs = Callable[[Path], Sequence[str]]
# Given the names of all the files, may pick one that is the whole model.
Alone = Callable[[Collection[str]], str | None]


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def fetch(
    model: str,
    revision: str | None,
    needs: Needs,
    cache: str | None = None,
    alone: Alone = lambda _: None,
) -> Path:
    """The model's folder: brought up to date if the hub allows, else as it was cached.

    If `alone` picks a file, then only that is fetched, and its path is returned.
    """
    path = Path(model).expanduser()
    if model and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a very long name)
        return path / (alone(_file_names(path, "*")) or "")
    if os.path.isfile(path):  # noqa: PTH113
        raise StartupError(f"{model} is a file; give the folder that holds config.json.")
    try:
        repository = _Repository(model, revision or constants.DEFAULT_REVISION, cache)
    except errors.HFValidationError as error:
        raise StartupError(
            f"{model!r} is neither a folder nor a model name like Qwen/Qwen3-0.6B."
        ) from error
    whole = ((each, _whole(each, needs, alone)) for each in repository.snapshots())
    snapshot, cached = next(((each, found) for each, found in whole if found), (path, None))
    try:
        timeout = ANSWER_SECONDS if cached else constants.HF_HUB_ETAG_TIMEOUT
        return repository.update(needs, alone, timeout)
    except StartupError:
        raise
    except Exception as error:  # the hub's client lets those of its HTTP library through
        if cached is None:
            raise StartupError(_explain(error, model, revision)) from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning(
                "%s cannot be brought up to date (%s), so its cached commit %s is used.",
                model,
                type(error).__name__,
                snapshot.name,
            )
        return cached


def fetch_tokenizer(name: str, revision: str | None = None, cache: str | None = None) -> Path:
    """The same without any weights."""

    def needs(folder: Path) -> list[str]:
        names = (*VOCABULARY_FILES, RANKS_FILE)
        return [next((each for each in names if (folder / each).is_file()), "tokenizer.json")]

    return fetch(name, revision, needs, cache)


@contextmanager
def offline() -> Iterator[None]:
    """Some of transformers' model code fetches kernels from the hub as it is imported."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


class _Repository:
    """One revision of a model on the hub, and its place in the cache that other programs share."""

    def __init__(self, name: str, revision: str, cache: str | None) -> None:
        self._name, self._revision = name, revision
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser().resolve()
        root = self._cache / repo_folder_name(repo_id=name, repo_type="model")
        self._refs, self._snapshots = root / "refs", root / "snapshots"

    def snapshots(self) -> list[Path]:
        """The cached commits that may stand for the revision, best first."""
        refs = {}
        for file in self._refs.rglob("*"):
            with suppress(OSError, ValueError):
                refs[file.relative_to(self._refs).as_posix()] = file.read_text().strip()
        commit = refs.get(self._revision, self._revision)
        named = [self._snapshots / commit] if _COMMIT.fullmatch(commit) else []
        if self._revision != constants.DEFAULT_REVISION:
            return named
        # The hub's client moves a ref before it downloads, so the ref may lead to a fragment.
        earlier = [each for each in self._snapshots.glob("*") if each.name not in refs.values()]
        return named + sorted(earlier, key=lambda each: each.stat().st_mtime, reverse=True)

    def update(self, needs: Needs, alone: Alone, timeout: float) -> Path:
        commit = self._commit(timeout)
        listing = HfApi().model_info(self._name, revision=commit, timeout=timeout)
        offered = {file.rfilename for file in listing.siblings or ()}
        folder = self._snapshots / commit
        if file := alone(offered):
            self._download(commit, [file], bar=None)
        else:
            self._download(commit, filter(_is_small, offered), bar=_NoBar)
            self._download(commit, offered.intersection(needs(folder)), bar=None)
        self._move_ref(commit)
        return folder / (file or "")

    def _commit(self, timeout: float) -> str:
        """Asked as transformers asks it, so that the two read the same files."""
        url = hf_hub_url(self._name, "config.json", revision=self._revision)
        try:
            commit = get_hf_file_metadata(url, timeout=timeout).commit_hash
        except errors.RemoteEntryNotFoundError as error:
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        if not commit or not _COMMIT.fullmatch(commit):
            raise errors.FileMetadataError("the answer names no commit")
        return commit

    def _download(self, commit: str, names: Iterable[str], bar: Any) -> None:
        """A file that is cached costs no request."""
        download = partial(
            hf_hub_download, self._name, revision=commit, cache_dir=self._cache, tqdm_class=bar
        )
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(download, names))

    def _move_ref(self, commit: str) -> None:
        """Last of all, so that an update that fails leaves the revision where it works."""
        ref = self._refs / self._revision
        with suppress(OSError):  # a read-only cache
            if commit != self._revision and not (ref.is_file() and ref.read_text() == commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
                draft.write_text(commit)
                draft.replace(ref)


def _is_small(name: str) -> bool:
    """Patterns hold from the top of the repository, since subfolders hold other formats."""
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in SMALL_FILES)


def _whole(snapshot: Path, needs: Needs, alone: Alone) -> Path | None:
    """What `fetch` may return of a cached commit."""
    try:
        if file := alone(_file_names(snapshot, "**/*")):
            return snapshot / file
        return snapshot if all((snapshot / name).is_file() for name in needs(snapshot)) else None
    except StartupError:
        return None


def _file_names(folder: Path, pattern: str) -> list[str]:
    files = filter(os.path.isfile, folder.glob(pattern))
    return [file.relative_to(folder).as_posix() for file in files]


def _explain(error: Exception, model: str, revision: str | None) -> str:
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
