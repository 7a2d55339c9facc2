"""Turns dataclass fields into flags, and checks the values they are given."""

from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from octavo_core.errors import StartupError

T = TypeVar("T")


def flag(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    secret: bool = False,
) -> T:
    """A setting with its help text and its bounds. A tuple is a flag that may be repeated."""
    metadata = {"help": help, "least": least, "above": above, "most": most}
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
            if value is not None and (rule := _broken_rule(setting, value)):
                given = f", not {value!r}" if setting.repr else ""
                raise StartupError(f"{flag_name(setting.name)} must be {rule}{given}.")

    def variables(self) -> dict[str, str]:
        """The environment that gives another process these settings."""
        return {
            variable_name(setting.name): " ".join(value) if isinstance(value, tuple) else str(value)
            for setting in fields(self)
            if (value := getattr(self, setting.name)) != setting.default
        }


def _broken_rule(setting: Field[Any], value: Any) -> str | None:
    if get_origin(setting.type) is Literal and value not in get_args(setting.type):
        return "one of " + ", ".join(get_args(setting.type))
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
