"""Turns dataclass fields into flags, and checks the values they are given."""

import json
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from octavo_core.errors import StartupError

T = TypeVar("T")
JsonObject = Mapping[str, Any] | None  # a flag or a variable gives it as text


def flag(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    choices: tuple[str, ...] = (),
    secret: bool = False,
) -> T:
    """A setting with its help text and its bounds. A tuple is a flag that may be repeated.

    `choices` is for a list that is too long to show in the help, as a `Literal` type would be.
    """
    metadata = {"help": help, "least": least, "above": above, "most": most, "choices": choices}
    return field(default=default, metadata=metadata, repr=not secret)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "OCTAVO_" + name.upper()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of flags. It cannot be built with a value out of bounds."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None and setting.type == JsonObject:
                value = json_object(flag_name(setting.name), value)
                object.__setattr__(self, setting.name, value)
            if value is not None and (rule := _broken_rule(setting, value)):
                given = f", not {value!r}" if setting.repr else ""
                raise StartupError(f"{flag_name(setting.name)} must be {rule}{given}.")

    def variables(self) -> dict[str, str]:
        """The environment that gives another process these settings."""
        return {
            variable_name(setting.name): _as_text(value)
            for setting in fields(self)
            if (value := getattr(self, setting.name)) != setting.default
        }


def json_object(name: str, given: object) -> dict[str, Any]:
    """The object that a text spells, or a copy of a dict that JSON can hold."""
    try:
        value = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise StartupError(f"{name} must be a JSON object ({error}).") from None
    if not isinstance(value, dict):
        raise StartupError(f'{name} must be a JSON object, such as {{"key": 1}}.')
    return value


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(value)
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _broken_rule(setting: Field[Any], value: Any) -> str | None:
    literal = get_origin(setting.type) is Literal
    choices = get_args(setting.type) if literal else setting.metadata["choices"]
    if choices and value not in choices:
        return "one of " + ", ".join(choices)
    # A variable holds the values of a repeated flag with spaces between them.
    if isinstance(value, tuple) and any(each.split() != [each] for each in value):
        return "one word each time"
    # Each test is written so that NaN fails it.
    if (least := setting.metadata["least"]) is not None and not value >= least:
        return f"at least {least}"
    if (above := setting.metadata["above"]) is not None and not value > above:
        return f"above {above}"
    if (most := setting.metadata["most"]) is not None and not value <= most:
        return f"at most {most}"
    return None
