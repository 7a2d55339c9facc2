"""The values of `--lora-modules`: NAME=PATH, or vLLM's JSON object with a name and a path."""

import json
from collections.abc import Iterable, Mapping

from octavo_core.errors import StartupError
from octavo_core.settings.adapter_limits import MAX_ADAPTERS, MAX_PATH_CHARS, name_problem
from octavo_core.settings.flags import json_object

HUB_PREFIX = "hub:"  # in --allowed-lora-sources, where anything else is a folder


def parse_lora_modules(values: Iterable[object]) -> dict[str, str]:
    """Each adapter's path, by its name."""
    paths: dict[str, str] = {}
    for name, path in map(_name_and_path, values):
        if problem := name_problem(name):
            raise StartupError(f"A name in --lora-modules {problem}, not {name!r}.")
        if paths.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules gives {name} two paths.")
    if len(paths) > MAX_ADAPTERS:
        raise StartupError(f"--lora-modules has {len(paths)} names; the limit is {MAX_ADAPTERS}.")
    return paths


def as_words(values: Iterable[object]) -> tuple[str, ...]:
    """The same adapters with one word for each, as a variable needs them."""
    words = []
    for name, path in parse_lora_modules(values).items():
        word = f"{name}={path}"
        if word.split() != [word] or "=" in name or name.startswith("{"):
            word = json.dumps({"name": name, "path": path}, separators=(",", ":"))
        words.append(word.replace(" ", r"\u0020"))
    return tuple(words)


def _name_and_path(value: object) -> tuple[str, str]:
    name: object
    path: object
    if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
        given = json_object("--lora-modules", value)  # its base_model_name is only a label
        name, path = given.get("name"), given.get("path")
    else:
        name, _, path = str(value).partition("=")
    if not (isinstance(name, str) and isinstance(path, str) and path):
        raise StartupError(
            f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {value!r}.'
        )
    if len(path) > MAX_PATH_CHARS or not path.isprintable():
        raise StartupError(
            f"A path in --lora-modules must be printable, in {MAX_PATH_CHARS} characters at most."
        )
    return name, path
