"""From options as vLLM's users give them to our own."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from octavo_core.errors import StartupError
from octavo_core.settings.flags import flag_name, json_object
from octavo_core.settings.vllm.flags import CONVERSIONS, RULES
from octavo_core.settings.vllm.rules import Harmless, Options, Unsupported, apply


class Translation(NamedTuple):
    options: dict[str, Any]
    notes: list[str]  # a log line for each option that has no effect


def translate(given: Options, own: Collection[str]) -> Translation:
    """`own` names the settings that the caller has. A name that nobody knows is passed on.

    Every refusal is in the one error, so that a long command line is mended in one go.
    """
    given = {name: value for name, value in given.items() if value is not None}
    options: dict[str, Any] = {}
    notes, refusals = [], []
    for name, value in given.items():
        rule = (CONVERSIONS if name in own else RULES).get(name)
        try:
            outcome = apply(rule, value, given) if rule else {name: value}
        except Unsupported as reason:
            refusals.append(f"{flag_name(name)} {reason}.")
            continue
        if isinstance(outcome, Harmless):
            notes.append(f"{flag_name(name)} has no effect: {outcome.reason}.")
        else:
            _add(options, outcome)
    if refusals:
        raise StartupError("\n".join(refusals))
    return Translation(options, notes)


def _add(options: dict[str, Any], more: Options) -> None:
    for name, value in more.items():
        earlier, flag = options.get(name, value), flag_name(name)
        if str(earlier) == str(value):
            options[name] = value
        elif isinstance(earlier, Mapping) or isinstance(value, Mapping):
            options[name] = json_object(flag, earlier) | json_object(flag, value)
        else:
            raise StartupError(f"{flag} is set twice, to {earlier} and to {value}.")
