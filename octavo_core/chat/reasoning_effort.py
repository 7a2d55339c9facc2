"""OpenAI's `reasoning_effort`, in the variables that a model's template has for it."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from octavo_core.chat.template_probe import probe_prompt
from octavo_core.text.template import ChatTemplate

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_COMMON_LEVELS = ("low", "medium", "high")
_OFF_LEVELS = ("none", "no_think")
_UNKNOWN_LEVEL = "octavolevel"
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_SWITCHES: dict[str, tuple[Any, Any]] = {  # the value for off, and for on
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "disable_reasoning": (True, False),
    "thinking_budget": (0, -1),
}


class _Controls(NamedTuple):
    switch: dict[str, Any]  # turns reasoning on, or off; empty if the template has no such thing
    level_variable: str = ""
    levels: tuple[str, ...] = ()  # that it may be set to, the lowest first


def effort_variables(template: ChatTemplate, with_tools: bool, effort: str) -> dict[str, Any]:
    """Empty if nothing that could be set changes the prompt."""
    switch, variable, levels = _controls(template, with_tools, effort != "none")
    if not levels:
        return switch
    if effort == "none":
        effort = levels[0]
    elif effort in _LEVELS:
        rank = _LEVELS.index(effort)
        effort = min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - rank))
    return switch | {variable: effort}


@lru_cache(maxsize=256)
def _controls(template: ChatTemplate, with_tools: bool, reasons: bool) -> _Controls:
    def prompts(known: dict[str, Any], name: str, values: Iterable[Any]) -> dict[Any, str]:
        """By value, for those that the template accepts."""
        found = {each: probe_prompt(template, with_tools, known | {name: each}) for each in values}
        return {value: prompt for value, prompt in found.items() if prompt is not None}

    switch = {}
    for name, values in _SWITCHES.items():
        if len(set(prompts({}, name, values).values())) > 1:
            switch[name] = values[reasons]
            break
    for name in _LEVEL_VARIABLES:
        by_level = prompts(switch, name, (*_OFF_LEVELS, *_LEVELS, _UNKNOWN_LEVEL))
        if len(set(by_level.values())) > 1:
            return _Controls(switch, name, _usable_levels(by_level, reasons))
    return _Controls(switch)


def _usable_levels(prompts: dict[str, str], reasons: bool) -> tuple[str, ...]:
    if _UNKNOWN_LEVEL in prompts.get(_UNKNOWN_LEVEL, ""):  # it copies any word into the prompt
        return _COMMON_LEVELS
    if reasons:
        return tuple(level for level in _LEVELS if level in prompts)
    # A word that it does not know may be taken for its default.
    high = prompts.get("high")
    return tuple(level for level in (*_OFF_LEVELS, *_LEVELS) if prompts.get(level, high) != high)
