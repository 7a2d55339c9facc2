"""Reads a command line as vLLM's users write it, into a value for each option."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from enum import Enum, auto
from typing import Any

from octavo.cli.config_file import read_config
from octavo_core.errors import StartupError
from octavo_core.settings.flags import flag_name, json_object
from octavo_core.settings.vllm import flags as vllm
from octavo_core.settings.vllm.values import count

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}


class UsageError(Exception):
    """The command line itself is malformed."""


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    MANY = auto()


class CommandLine:
    """`own` has the command's options, and `short_forms` any such as -i that they have."""

    def __init__(
        self, own: Mapping[str, Takes], short_forms: Mapping[str, str], *, takes_model: bool
    ) -> None:
        self._takes = {
            **dict.fromkeys(vllm.SWITCHES, Takes.NOTHING),
            **dict.fromkeys(vllm.VALUED, Takes.ONE),
            **dict.fromkeys(vllm.LISTS, Takes.MANY),
            **own,
        }
        if "served_model_name" in own:
            self._takes["served_model_name"] = Takes.MANY
        self._short_forms = vllm.SHORT_FORMS | dict(short_forms)
        self._takes_model = takes_model  # as an argument, with no flag before it

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The options of the command line, over those of its --config files."""
        given, words = self._split(arguments)
        saved = [pair for name, path in given if name == "config" for pair in self._read_file(path)]
        self._place_model(given, words, known=any(name == "model" for name, _ in saved))
        options = self._merge(self._merge({}, saved), given)
        options.pop("config", None)
        return options

    def _split(self, arguments: Sequence[str]) -> tuple[list[tuple[str, Any]], list[str]]:
        """Each flag with its value, and the words that belong to no flag."""
        rest = deque(arguments)
        given: list[tuple[str, Any]] = []
        words: list[str] = []
        while rest:
            word = rest.popleft()
            if word == "--":
                return given, [*words, *rest]
            if not _is_flag(word):
                words.append(word)
                continue
            key, value = self._long_form(word)
            name, takes = self._resolve(key)
            if value is None and takes is not Takes.NOTHING:
                # As an unset variable leaves it. Taking the next flag could turn a key into a name.
                if not rest or self._is_known_flag(rest[0]):
                    raise UsageError(f"{word} needs a value.")
                value = rest.popleft()
            if takes is Takes.MANY:
                values = [value]
                while rest and not _is_flag(rest[0]):
                    values.append(rest.popleft())
                given.append((name, values))
            else:
                given.append((name, True if value is None else value))
        return given, words

    def _is_known_flag(self, word: str) -> bool:
        key = word.partition("=")[0]
        name = key.removeprefix("--").replace("-", "_").removeprefix("no_")
        return key in self._short_forms or (key.startswith("--") and name in self._takes)

    def _long_form(self, word: str) -> tuple[str, str | None]:
        """A flag without its dashes, and the value that is attached to it."""
        key, equals, value = word.partition("=")
        if not key.startswith("--"):
            short, dot, path = key.partition(".")
            if short in self._short_forms:
                key = self._short_forms[short] + dot + path
            elif word[:2] in self._short_forms:  # -O3
                return self._short_forms[word[:2]], word[2:]
            else:
                raise UsageError(f"No such option: {key}")
        return key.removeprefix("--"), value if equals else None

    def _resolve(self, key: str) -> tuple[str, Takes]:
        """A flag's full name. It may have a `no_` before it, or a path into its JSON after it."""
        typed, dot, path = key.partition(".")
        name = typed.replace("-", "_")
        if name.startswith("no_") and self._takes.get(name[3:]) is Takes.NOTHING and not dot:
            return name, Takes.NOTHING
        if name not in self._takes:
            # As in vLLM, the start of a name will do if only one has it.
            longer = [each for each in self._takes if each.startswith(name)]
            if len(longer) != 1:
                close = longer[:3] or get_close_matches(name, self._takes, 1, cutoff=0.85)
                hint = f" Did you mean {' or '.join(map(flag_name, close))}?" if close else ""
                raise UsageError(f"No such option: --{typed}.{hint}")
            [name] = longer
        if dot and not (path and self._takes_json(name)):
            raise UsageError(f"No such option: --{key}.")
        return name + dot + path, Takes.ONE if dot else self._takes[name]

    def _takes_json(self, name: str) -> bool:
        if self._takes[name] is Takes.MANY:
            return name in vllm.LISTS or name == "lora_modules"
        return self._takes[name] is Takes.ONE and name != "config"

    def _read_file(self, path: str) -> list[tuple[str, Any]]:
        try:
            saved = [self._read_entry(key, value) for key, value in read_config(path)]
        except UsageError as error:
            raise StartupError(f"In --config {path}: {error}") from None
        return [(name, value) for name, value in saved if value not in (None, [])]

    def _read_entry(self, key: str, value: Any) -> tuple[str, Any]:
        name, takes = self._resolve("model" if key == "model_tag" else key.lstrip("-"))
        if name == "config":
            raise UsageError("It may not name another --config.")
        if value in (None, []):
            if name in ("api_key", "api_keys_file"):  # as a template may leave a missing secret
                raise UsageError(f"{key} has no value, which would leave the server open.")
        elif takes is Takes.MANY:
            value = value if isinstance(value, list) else [value]
            if not self._takes_json(name) and not all(isinstance(each, str) for each in value):
                raise UsageError(f"{key} takes a word or a list of words.")
        elif isinstance(value, list) and name in self._takes and name not in vllm.VALUED:
            raise UsageError(f"{key} takes one value, not a list.")
        return name, value

    def _place_model(self, given: list[tuple[str, Any]], words: list[str], known: bool) -> None:
        """In `--api-key KEY MODEL` the last word is the model, if nothing else names one."""
        named = any(name == "model" for name, _ in given)
        if self._takes_model and not (words or named or known):
            lists = [value for _, value in given if isinstance(value, list) and len(value) > 1]
            if len(lists) > 1:
                raise UsageError("Put MODEL first: it cannot be told from the values of a flag.")
            words += [each.pop() for each in lists]
        if len(words) > (self._takes_model and not named):
            raise UsageError(f"Got an unexpected extra argument ({words[-1]}).")
        given += [("model", word) for word in words]

    def _merge(self, earlier: dict[str, Any], given: list[tuple[str, Any]]) -> dict[str, Any]:
        """A later value replaces an earlier one, but the repeats of a list add up."""
        options, lists = dict(earlier), dict[str, list[Any]]()
        for key, value in given:
            name, _, path = key.partition(".")
            if path:
                base = json_object(flag_name(name), options.get(name, {}))
                options[name] = _with_path(base, path, value)
            elif name not in self._takes:
                options[name.removeprefix("no_")] = not _switch(name, value)
            elif self._takes[name] is Takes.NOTHING:
                options[name] = _switch(name, value)
            elif self._takes[name] is Takes.MANY:
                before = lists.get(name, [])
                # Replies carry a model's first name, which has to come from the last flag.
                joined = value + before if name == "served_model_name" else before + value
                options[name] = lists[name] = joined
            else:
                options[name] = value
        return options


def _is_flag(word: str) -> bool:
    return re.match(r"-[^\d.]", word) is not None


def _switch(name: str, value: object) -> bool:
    if (state := _SWITCH_WORDS.get(str(value).lower())) is None:
        raise UsageError(f"{flag_name(name)} is a switch, so it is true or false, not {value!r}.")
    return state


def _with_path(base: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """`a.b 1` sets {"a": {"b": 1}}, and `a+ x,y` adds to the list at "a"."""
    key, _, rest = path.partition(".")
    if rest:
        inner = base.get(key)
        return base | {key: _with_path(inner if isinstance(inner, dict) else {}, rest, value)}
    if key.endswith("+"):
        before = base.get(key[:-1])
        items = str(value).split(",")
        return base | {key[:-1]: before + items if isinstance(before, list) else items}
    with suppress(TypeError, ValueError, RecursionError):
        return base | {key: json.loads(value)}
    return base | {key: count(value)}
