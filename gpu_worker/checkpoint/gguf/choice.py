"""Which GGUF file a model's name means, in a folder or in a repository on the hub.

model.gguf                a file
owner/name/model.gguf     a file of a repository
owner/name:Q4_K_M         the file of a repository, or of a folder, that has this in its name
owner/name                its only GGUF file, if it has no safetensors weights
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gpu_worker.checkpoint.gguf.file import split_error
from octavo_core.errors import StartupError

MAX_LISTED = 40
# By --load-format, the files beside which GGUF ones are passed over.
_PREFERRED = {
    "auto": ("model.safetensors", "model.safetensors.index.json"),
    "safetensors": ("config.json",),
    "dummy": ("config.json",),
    "gguf": (),
}
_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.IGNORECASE)
_TAGGED = re.compile(r"(.+):([\w.-]+)")
_NO_MODEL = re.compile(
    r"(^|[-./_])mmproj|(^|/)(imatrix|(mtp|eagle3|dflash|dspark)-)[^/]*$|[-.]imatrix\.gguf$",
    re.IGNORECASE,
)
_PART = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$", re.IGNORECASE)


def _is_gguf(path: Path) -> bool:
    """Ollama keeps its files under their hashes, so the first bytes count too."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    except OSError:
        return path.suffix.lower() == ".gguf"


@dataclass(frozen=True)
class GGUFChoice:
    place: str  # a folder, or a name on the hub
    file: str | None = None
    tag: str | None = None
    load_format: str = "auto"

    def __call__(self, names: Collection[str]) -> str | None:
        """Given all the files of `place`. None if its model is not a GGUF one."""
        if self.file:
            found = [self.file] if self.file in names else []
        elif not self.tag and any(name in names for name in _PREFERRED[self.load_format]):
            return None
        else:
            found = [name for name in _models(names) if self._has_tag(name)]
        if whole := [name for name in found if not _PART.search(name)]:
            # A repository may hold one type both whole and in parts.
            if len(candidates := whole if self.tag else found) > 1:
                raise StartupError(
                    f"{self.place} has several GGUF files; name one, as in {self.place}/{whole[0]}"
                    f" or {self.place}:Q4_K_M. They are {_listed(candidates)}."
                )
            return whole[0]
        if found:
            raise split_error(f"{self.place}/{found[0]}")
        if not (self.file or self.tag or self.load_format == "gguf"):
            return None
        if not (others := _models(names)):
            raise StartupError(f"{self.place} has no GGUF file.")
        raise StartupError(
            f"{self.place} has no {self.file or self.tag}; its GGUF files are {_listed(others)}."
        )

    def _has_tag(self, name: str) -> bool:
        pattern = rf"(^|[-./_]){re.escape(self.tag or '')}[-.]"
        return not self.tag or bool(re.search(pattern, name, re.IGNORECASE))


def read_choice(model: str, load_format: str = "auto") -> GGUFChoice:
    path = Path(model).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a very long name)
        if os.path.isfile(path) and _is_gguf(path):  # noqa: PTH113
            return GGUFChoice(str(path.parent), file=path.name)
        return GGUFChoice(model, load_format=load_format)
    if model.lower().endswith(".gguf"):
        # With one slash it is a file that is missing, or else a repository.
        named = _IN_REPOSITORY.fullmatch(model)
        if os.path.isdir(path.parent) or not (named or re.fullmatch(r"\w[^/]*/[^/]+", model)):  # noqa: PTH112
            raise StartupError(f"There is no file {model}.")
        if named:
            return GGUFChoice(named[1], file=named[2])
    if tagged := _TAGGED.fullmatch(model):
        return GGUFChoice(tagged[1], tag=tagged[2])
    return GGUFChoice(model, load_format=load_format)


def _models(names: Collection[str]) -> list[str]:
    """Vision towers, heads that draft and importance matrices come as GGUF files too."""
    return sorted(n for n in names if n.lower().endswith(".gguf") and not _NO_MODEL.search(n))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
