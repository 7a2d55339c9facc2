"""Patterns: the fixed text of a reply format, with holes for what varies.

A pattern is a string in which each hole is one private-use character, as in
f"<function={NAME}>". Its whitespace is what the model writes, but a reader takes any or none.
"""

import re
from functools import lru_cache
from typing import NamedTuple

Pattern = str

NAME, ID, INDEX, KEY, TYPE = HOLES = tuple("\ue000\ue001\ue002\ue003\ue004")
MAX_HOLE_CHARS = 256
_HOLE = f"[{''.join(HOLES)}]"
_HOLE_CHARS = {
    NAME: r"[\w./:-]",
    ID: r"[\w.:-]",
    INDEX: "[0-9]",
    KEY: r"[^<>\"'{}()=,\n]",
    TYPE: r"\w",
}

# Text that may well be one token: <tool_call>, <|end|>, [TOOL_CALLS].
MARKER = re.compile(rf"<[^<>\s{''.join(HOLES)}]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|{_HOLE}|[\s)\]}}]")


class Word(NamedTuple):
    text: str
    chars: re.Pattern[str] | None  # for a hole: matches a run of what may fill it


def atoms(pattern: Pattern) -> list[str]:
    """Splits at markers, holes, whitespace and closing brackets, and keeps them all."""
    return [atom for atom in re.split(f"({_ATOM.pattern})", pattern) if atom]


@lru_cache(maxsize=4096)
def words(pattern: Pattern) -> tuple[Word, ...]:
    """What a reader looks for. A hole ends where the word after it can begin."""
    found = [atom for atom in atoms(pattern) if not atom.isspace()]
    return tuple(
        Word(word, _filling(word, after[:1]) if word in HOLES else None)
        for word, after in zip(found, [*found[1:], " "], strict=False)
    )


def _filling(hole: str, stop: str) -> re.Pattern[str]:
    other = "" if stop.isalnum() or stop == " " else f"(?!{re.escape(stop)})"
    return re.compile(f"(?:{other}{_HOLE_CHARS[hole]})*")


def can_fill(pattern: Pattern, hole: str, text: str) -> bool:
    """Whether a reader would get `text` back from that hole."""
    fillings = (chars for word, chars in words(pattern) if chars and word == hole)
    is_trim = text == text.strip() and text[:1] not in ("", "/")
    return (
        is_trim and len(text) <= MAX_HOLE_CHARS and all(chars.fullmatch(text) for chars in fillings)
    )


def fill(pattern: Pattern, values: dict[str, str]) -> str:
    return pattern.translate(str.maketrans(values))


def before_holes(pattern: Pattern) -> str:
    return re.split(_HOLE, pattern, maxsplit=1)[0]


def squeezed(pattern: Pattern) -> str:
    return "".join(pattern.split())


def leading_space(pattern: Pattern) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def trailing_space(pattern: Pattern) -> str:
    return pattern[len(pattern.rstrip()) :]


def common_prefix(first: str, second: str) -> str:
    """In whole atoms, so that it never ends inside a marker."""
    shared = []
    for ours, theirs in zip(atoms(first), atoms(second), strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    return "".join(shared)
