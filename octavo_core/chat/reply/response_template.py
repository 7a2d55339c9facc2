"""From a model's `response_template`, which transformers defines, to a reply format.

Its regular expressions become patterns, so that they can drive a grammar as well as a parser.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo_core.chat.reply.format import CallSyntax, KeyedArguments, ReasoningFormat, ReplyFormat
from octavo_core.chat.reply.pattern import ID, INDEX, KEY, NAME, TYPE, Pattern

Field = Mapping[str, Any]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_VALUE = "\ue0ff"  # stands for the value in a tag's pattern
_MAX_ALTERNATIVES = 64
_TOKEN = re.compile(
    r"""(?P<group>\((?:\?P?<(?P<name>\w+)>|\?:|(?!\?)))
    | (?P<space>(?:\\[sn]|\[(?:\\[snrt]|\ )+\]|\ )[*+?]\??)
    | (?P<run>(?:\[(?:\\.|[^\]])+\]|\\[wdS]|\.)(?:[*+]|\{[\d,]+\})\??)
    | (?P<edge>[$^]|\\[AZ])
    | (?P<char>\\[^a-mo-zA-Z0-9]|[^\\\[(){*+?.|])
    | (?P<symbol>[|)])""",
    re.VERBOSE,
)


class UnsupportedTemplate(Exception):
    """Says what in a response template cannot be followed."""


def from_response_template(template: Mapping[str, Any], eos: re.Pattern[str]) -> ReplyFormat:
    """`eos` finds the EOS tokens, which end a reply without being part of its text."""
    try:
        form = _format(template)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UnsupportedTemplate(f"it is malformed ({type(error).__name__}: {error})") from error
    calls = (
        replace(each, next=None, last=eos.split(each.last)[0]) if eos.search(each.last) else each
        for each in form.calls
    )
    separators = tuple(each for each in form.separators if not eos.search(each))
    return replace(form, calls=tuple(calls), separators=separators)


def _format(template: Mapping[str, Any]) -> ReplyFormat:
    if (version := template.get("version", 1)) != 1:
        raise UnsupportedTemplate(f"its version is {version}, not 1")
    fields = template["fields"]
    if unknown := set(fields) - {*_REASONING_FIELDS, "content", "tool_calls"}:
        raise UnsupportedTemplate(f"a reply has no place for its field {min(unknown)}")
    thought = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
    reasoning = None
    if thought:
        reasoning = ReasoningFormat(_markers(thought, "open"), _markers(thought, "close"), True)
        if not (reasoning.openings and reasoning.closings):
            raise UnsupportedTemplate("its reasoning lacks an opening or a closing marker")
    content = fields.get("content", {})
    openings, closings = _markers(content, "open"), _markers(content, "close")
    return ReplyFormat(
        reasoning=reasoning,
        calls=_calls(fields["tool_calls"]) if "tool_calls" in fields else (),
        # Where content has to be opened, each part of a reply is a message with a header.
        openings=(*openings, *_markers(template, "start_anchor")) if openings else (),
        separators=closings,
    )


def _markers(field: Field, key: str, holes: Mapping[str, str] = {}) -> tuple[Pattern, ...]:
    given = field.get(key, [])
    found = [given] if isinstance(given, str) else given
    if f"{key}_pattern" in field:
        found = _expand(field[f"{key}_pattern"], holes)
    return tuple(dict.fromkeys(each for each in found if each.strip()))


def _calls(field: Field) -> tuple[CallSyntax, ...]:
    transform = field.get("transform", "{content}")
    function = transform.get("function", transform) if isinstance(transform, dict) else transform
    if isinstance(function, str):
        function = {key: f"{function[:-1]}.{key}}}" for key in ("name", "arguments")}
    name, arguments = (function[key].strip("{}").split(".") for key in ("name", "arguments"))
    kind, options = field.get("content", "text"), field.get("content_args", {})
    openers = _markers(field, "open", {name[0]: NAME})
    closer = next(iter(_markers(field, "close")), "")
    head, between, tail, keyed = "", None, "", None
    if kind == "python-call-list":
        head, between, tail = f"[{NAME}(", f"), {NAME}(", ")]"
        keyed = KeyedArguments(key=f"{KEY}=", separator=", ", quote='"')
    elif openers and all(NAME in each for each in openers) and arguments == ["content"]:
        head, tail, keyed = _arguments(kind, options)
    elif kind == "json" and not options.get("string_delims") and not options.get("unquoted_keys"):
        head, tail = f'{{"{name[-1]}": "{NAME}", "{arguments[-1]}": ', "}"
        if field.get("transform_each"):
            head, between, tail = f"[{head}", f"}}, {head}", "}]"
    else:
        raise UnsupportedTemplate(f"its calls are {kind} with no name before their arguments")
    return tuple(
        CallSyntax(
            opener + head,
            between or (tail + closer + opener + head if field.get("repeats") else None),
            tail + closer,
            keyed,
        )
        for opener in openers or ("",)
    )


def _arguments(kind: str, options: Field) -> tuple[Pattern, Pattern, KeyedArguments | None]:
    """What comes before the arguments, what comes after, and their form."""
    if kind == "json" and not options.get("string_delims") and not options.get("unquoted_keys"):
        return "", "", None
    if kind == "json":
        [(quote, closing_quote), *_] = options.get("string_delims") or [('"', '"')]
        if quote != closing_quote:
            raise UnsupportedTemplate("its strings open and close with different markers")
        key = f"{KEY}:" if options.get("unquoted_keys") else f'"{KEY}":'
        return "{", "}", KeyedArguments(key=key, separator=",", quote=quote, escapes=quote == '"')
    if kind != "xml-inline":
        raise UnsupportedTemplate(f"its arguments are {kind}")
    by_word = options.get("value_parser_by", {})
    holes = {"key": KEY, "value": _VALUE, by_word.get("group", ""): TYPE}
    key, end = _expand(options["tag_pattern"], holes)[0].split(_VALUE)
    if KEY not in key or not end.strip() or options.get("merge_duplicates"):
        raise UnsupportedTemplate("its arguments are not each one key, one value and an end")
    return "", "", KeyedArguments(key=key, end=end, type_words=_type_words(by_word, options))


def _type_words(by_word: Field, options: Field) -> tuple[tuple[str, str], ...]:
    """The words that choose a value's parser. Of true and false, one implies the other."""
    if not by_word:
        return ()
    is_text = {
        word: each.get("name", "text") == "text" for word, each in by_word["parsers"].items()
    }
    default_is_text = (options.get("value_parser") or {}).get("name", "text") == "text"
    for word in {"true", "false"} - is_text.keys() if is_text.keys() & {"true", "false"} else ():
        is_text[word] = default_is_text
    text, other = ([word for word in is_text if is_text[word] == each] for each in (True, False))
    others = ("integer", "number", "boolean", "null", "array", "object")
    return (("string", text[0]), *((kind, other[0]) for kind in others))


def _expand(regex: str, holes: Mapping[str, str]) -> list[Pattern]:
    """The patterns that a regular expression stands for. `holes` are by the name of their group."""
    found, end = _alternatives(regex, 0, holes)
    if end < len(regex):
        raise UnsupportedTemplate(f"the expression {regex} has a stray bracket")
    return found


def _alternatives(regex: str, at: int, holes: Mapping[str, str]) -> tuple[list[Pattern], int]:
    done: list[Pattern] = []
    current = [""]
    while at < len(regex) and regex[at] != ")":
        token = _TOKEN.match(regex, at)
        if not token or len(done) + len(current) > _MAX_ALTERNATIVES:
            raise UnsupportedTemplate(f"the expression {regex} is too intricate at character {at}")
        at = token.end()
        if token["symbol"]:
            done, current = done + current, [""]
            continue
        if token["name"] in holes:
            options, at = [holes[token["name"]]], _group_end(regex, at)
        elif token["group"]:
            options, at = _alternatives(regex, at, holes)
            at += 1
        else:
            options = _options(token)
        if regex[at : at + 1] == "?":
            options, at = [*options, ""], at + 1
        current = [before + option for before in current for option in options]
    return done + current, at


def _options(token: re.Match[str]) -> list[Pattern]:
    if run := token["run"]:
        hole = INDEX if run.startswith((r"\d", "[0-9]")) else ID
        return ["", hole] if run.rstrip("?").endswith("*") else [hole]
    if space := token["space"]:
        return [" " if space.startswith(" ") or space.endswith("+") else "\n"]
    return ["\n" if token[0] == r"\n" else token[0][-1]] if token["char"] else [""]


def _group_end(regex: str, at: int) -> int:
    depth = 1
    for found in re.finditer(r"\\.|\[(?:\\.|[^\]])+\]|[()]", regex[at:]):
        depth += (found[0] == "(") - (found[0] == ")")
        if depth == 0:
            return at + found.end()
    raise UnsupportedTemplate(f"the expression {regex} leaves a group open")
