"""The three things that can become of one of vLLM's options."""

from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass
from typing import Any

# By name, with underscores. A value is text if it came from a command line or a file.
Options = Mapping[str, Any]

_UNSET = ("", "0", "0.0", "false", "none", "auto", "{}", "[]")


class Unsupported(Exception):
    """An option asks for what Octavo lacks. The caller adds the option's name."""

    def __init__(self, feature: str, advice: str = "") -> None:
        super().__init__(f"asks for {feature}, which Octavo lacks{advice and '; ' + advice}")


@dataclass(frozen=True)
class Harmless:
    """Leaving the option out changes no reply."""

    reason: str


@dataclass(frozen=True)
class Lacking:
    """Refused, unless it is off, empty, `auto`, or one of the values in `unless`."""

    feature: str
    advice: str = ""
    unless: Collection[str] = ()


# From an option's value and all the options given: ours that mean the same, or another rule.
Conversion = Callable[[Any, Options], "Options | Harmless | Lacking"]
Rule = Harmless | Lacking | Conversion


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def is_unset(value: object) -> bool:
    return (isinstance(value, Sized) and not len(value)) or str(value).lower() in _UNSET


def apply(rule: Rule, value: object, given: Options) -> Options | Harmless:
    """Our options that mean the same, or why none is needed. Raises `Unsupported`."""
    outcome = rule(value, given) if callable(rule) else rule
    if not isinstance(outcome, Lacking):
        return outcome
    if is_unset(value) or str(value).lower() in outcome.unless:
        return Harmless("with this value it asks for what Octavo does anyway")
    raise Unsupported(outcome.feature, outcome.advice)
