"""Writes calls as a model would, for a template that cannot."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo_core.chat.reply.format import CallSyntax, KeyedArguments
from octavo_core.chat.reply.pattern import ID, INDEX, KEY, NAME, TYPE, fill
from octavo_core.chat.reply.schema import json_type
from octavo_core.chat.reply.values import to_json


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    """Each call is a name and its arguments. Arguments that are no object are written as given."""
    between = f"{syntax.last}\n{syntax.first}" if syntax.next is None else syntax.next
    pieces, holes = [], {}
    for index, (name, arguments) in enumerate(calls):
        holes = {NAME: name, INDEX: str(index), ID: f"call{index:05}"}
        pieces.append(fill(between if index else syntax.first, holes))
        if syntax.keyed and isinstance(arguments, Mapping):
            pieces.append(_entries(syntax.keyed, list(arguments.items())))
        else:
            pieces.append(to_json(arguments))
    return "".join([*pieces, fill(syntax.last, holes)]).strip()


def _entries(form: KeyedArguments, entries: list[tuple[str, Any]]) -> str:
    written = []
    for key, value in entries:
        holes = {KEY: key, TYPE: dict(form.type_words).get(json_type(value), "")}
        text = _literal(form, value, is_outermost=True) if form.quote else _text(form, value)
        written.append(fill(form.key, holes) + text + fill(form.end, holes))
    return form.separator.join(written)


def _text(form: KeyedArguments, value: object) -> str:
    if isinstance(value, str):
        return value.join(form.wrapper) if form.wrapper and "<" in value else value
    if form.item_key and isinstance(value, dict):
        return _entries(form, list(value.items()))
    if form.item_key and isinstance(value, list):
        return _entries(form, [(form.item_key, item) for item in value])
    return to_json(value)


def _literal(form: KeyedArguments, value: object, is_outermost: bool = False) -> str:
    has_own_quote = form.quote not in ("'", '"')
    if isinstance(value, str) and (has_own_quote or (is_outermost and not form.escapes)):
        return form.quote + value + form.quote
    if isinstance(value, list) and has_own_quote:
        return f"[{form.separator.join(_literal(form, item) for item in value)}]"
    if isinstance(value, dict) and has_own_quote:
        return f"{{{_entries(form, list(value.items()))}}}"
    return to_json(value)
