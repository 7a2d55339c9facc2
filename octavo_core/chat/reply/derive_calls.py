"""Works out how calls are written, from replies that differ in one thing at a time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from octavo_core.chat.reply.format import CallSyntax, KeyedArguments, ReasoningFormat, distinct
from octavo_core.chat.reply.pattern import ID, INDEX, KEY, NAME, TYPE, Pattern, squeezed
from octavo_core.chat.reply.probe import ANSWER, IDS, NAMES, THOUGHT, Call
from octavo_core.chat.reply.schema import json_type

_KEY, _LATER_KEY, _VALUE, _NUMBER = "probe_key_a", "probe_key_b", "PROBE_VALUE", 73737
_ONE: Sequence[Call] = [(NAMES[0], {_KEY: _VALUE})]
_TWO: Sequence[Call] = [*_ONE, (NAMES[1], {_KEY: _VALUE})]
_HOLES = {**dict.fromkeys(NAMES, NAME), **dict.fromkeys(IDS, ID), _KEY: KEY, _LATER_KEY: KEY}
_CALL_NUMBER = re.compile(rf'(?<=")[0-2](?=")|(?<={NAME}:)[0-2]\b')
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEY}"\s*:\s*"{_VALUE}"\s*\}}')
_TAG = re.compile(r"<[^<>]*>")


class Body(Protocol):
    """The reply that a template makes of these, after any reasoning."""

    def __call__(self, answer: str = "", calls: Sequence[Call] = (), thought: str = "") -> str: ...


def derive_calls(body: Body, reasoning: ReasoningFormat | None) -> tuple[CallSyntax, ...]:
    """Nothing if the template renders no call, or none of a shape that is known here."""
    one = _with_holes(body(calls=_ONE))
    arguments, keyed = _JSON_ARGUMENTS, None
    if not arguments.search(one):
        if not (found := _keyed(body)):
            return ()
        arguments, keyed = found
    parts = arguments.split(_with_holes(body(calls=_TWO)))
    first, *between, last = parts if len(parts) == 3 else arguments.split(one)
    if NAME not in first or not all(NAME in each for each in between):
        return ()
    # A call may begin in another way after reasoning, or after text.
    others = [body(calls=_ONE, thought=THOUGHT), body(ANSWER, _ONE).partition(ANSWER)[2]]
    firsts = [first, *(arguments.split(_with_holes(each))[0] for each in others)]
    if reasoning and between and (closing := reasoning.closings[0].strip()) in between[0]:
        firsts.append(between[0].partition(closing)[2])  # each call is a message of its own
    return tuple(
        CallSyntax(each, between[0] if between else None, last.rstrip(), keyed)
        for each in distinct(firsts)
        if NAME in each and not any(probe in each for probe in (THOUGHT, ANSWER, _VALUE))
    )


def _with_holes(text: str) -> Pattern:
    return _CALL_NUMBER.sub(INDEX, re.sub("|".join(_HOLES), lambda found: _HOLES[found[0]], text))


def _keyed(body: Body) -> tuple[re.Pattern[str], KeyedArguments] | None:
    """What finds the probe's one argument, and the form of arguments."""

    def render(arguments: dict[str, Any]) -> Pattern:
        return _with_holes(body(calls=[(NAMES[0], arguments)]))

    before, found, after = render({_KEY: _VALUE}).partition(_VALUE)
    if not found or KEY not in before or not (cuts := _entry_bounds(before, after, render({}))):
        return None
    start, stop = cuts
    key, end = before[start:], after[:stop]

    def entry(value: object) -> Pattern:
        text = render({_KEY: value})
        return text[start : len(text) - len(after) + stop]

    between = render({_KEY: _VALUE, _LATER_KEY: _VALUE}).partition(_VALUE)[2].partition(_VALUE)[0]
    separator = between.removeprefix(end).removesuffix(key.lstrip())
    both = body(calls=[(NAMES[0], {_LATER_KEY: _VALUE, _KEY: _VALUE})])
    form = KeyedArguments(
        key=key,
        end=end,
        separator=separator if separator.strip() else "",
        sorted_keys=both.find(_KEY) < both.find(_LATER_KEY),
    )
    samples = (_VALUE, _NUMBER, 0.5, True, None, [_VALUE], {_LATER_KEY: _VALUE})
    form = _with_notation(form, {json_type(each): entry(each) for each in samples})
    form = _with_escapes(form, entry(f"{_VALUE}<\\\n{_VALUE}"))
    if not (form.quote or form.end.strip()):
        return None
    return re.compile(re.escape(key + _VALUE + end)), form


def _entry_bounds(before: Pattern, after: Pattern, without: Pattern) -> tuple[int, int] | None:
    """Where an argument starts and stops: at the first cuts that leave a call with none."""
    wanted = squeezed(without)
    for start in _cuts(before[: before.index(KEY)], before):
        for stop in _cuts(after, after):
            if squeezed(before[:start] + after[stop:]) == wanted:
                return start, stop
    return None


def _cuts(text: str, whole: str) -> list[int]:
    inside = {at for tag in _TAG.finditer(whole) for at in range(tag.start() + 1, tag.end())}
    return [at for at in range(len(text) + 1) if at not in inside]


def _with_notation(form: KeyedArguments, entries: dict[str, Pattern]) -> KeyedArguments:
    """Compares an argument of each type with a string, to see how the types are told apart."""
    number_key, _, number_end = entries["integer"].partition(str(_NUMBER))
    if number_key != form.key and form.key.startswith(number_key):
        return replace(form, key=number_key, end=number_end, quote=form.key[len(number_key) :])
    ours, theirs = re.split(r"(\w+)", form.key), re.split(r"(\w+)", number_key)
    if len(ours) == len(theirs) and ours != theirs:
        at = next(at for at, word in enumerate(ours) if word != theirs[at])
        head, tail = "".join(ours[:at]), "".join(ours[at + 1 :])
        found = {kind: re.match(rf"{re.escape(head)}(\w+)", each) for kind, each in entries.items()}
        type_words = tuple((kind, word[1]) for kind, word in found.items() if word)
        return replace(form, key=head + TYPE + tail, type_words=type_words)
    nested = re.escape(form.key) + re.escape(form.key).replace(KEY, r"(\w+)") + _VALUE
    item = re.match(nested, entries["array"])
    return replace(form, item_key=item[1]) if item else form


def _with_escapes(form: KeyedArguments, entry: Pattern) -> KeyedArguments:
    """`entry` is an argument whose text has characters that a template might protect."""
    before, _, rest = entry.partition(_VALUE)
    text, _, after = rest.partition(_VALUE)
    if form.quote:
        return replace(form, escapes="\\\\" in text)
    if before.startswith(form.key) and before != form.key:
        return replace(form, wrapper=(before[len(form.key) :], after.removesuffix(form.end)))
    return form
