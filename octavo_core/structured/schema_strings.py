"""Formats and patterns of JSON Schema, as llguidance can enforce them."""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer, regex_to_lark


class Format(NamedTuple):
    """A format that llguidance has, if any, narrowed by patterns."""

    base: str | None
    patterns: tuple[str, ...] = ()


# llguidance's own formats allow year 0, February 29 in any year and a 60th second in any minute.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[^2]|1.|02-([01]|2[0-8]))|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
FORMATS = {
    **{name: Format(name) for name in ("duration", "email", "hostname", "ipv4", "ipv6")},
    **{name: Format(name) for name in ("uri", "uuid")},
    "date": Format("date", (_REAL_DAY,)),
    "time": Format("time", ("^..:..:[0-5]",)),
    "date-time": Format("date-time", (_REAL_DAY, "^.{11}..:..:[0-5]")),
    "idn-email": Format("email"),
    "idn-hostname": Format("hostname"),
    "iri": Format("uri"),
    "json-pointer": Format(None, ("^(/([^~/]|~[01])*)*$",)),
    "base64": Format(None, (_BASE64,)),
    **{f"uuid{n}": Format("uuid", (f"^.{{14}}{n}.{{4}}[89abAB]",)) for n in range(1, 9)},
}
# JSON Schema defines these, so they are constraints. Any other format is an annotation.
UNENFORCEABLE_FORMATS = frozenset(
    {"regex", "uri-reference", "iri-reference", "uri-template", "relative-json-pointer"}
)
# Annotations that every string meets, so there is nothing to tell the caller.
FREE_FORMATS = frozenset({"binary", "password", "path", "file-path", "directory-path"})
KEY_FORMATS = {"uuid": _UUID}  # a key can be given a pattern, but not a format

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|[()]", re.DOTALL)
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
# Negative look-aheads that Zod (an email address) and pydantic (a decimal) start a pattern with.
_COMPLEMENTS = {r"\.": "^([^.]|$)", r".*\.\.": r"^(\.?[^.])*\.?$", "^[-+.]*$": "[^-+.]"}
_MAX_LOOK_AHEADS = 8
_CHEAP_PATTERN_CHARS = 500


def regular_patterns(pattern: str) -> list[str] | None:
    """Patterns that say the same together, with no look-around. None if there are none."""
    found: list[str] = []
    while pattern.startswith(("^(?=", "^(?!")) and len(found) < _MAX_LOOK_AHEADS:
        end = _end_of_group(pattern)
        inner = pattern[4:end]
        if (same := f"^({inner})" if pattern[3] == "=" else _COMPLEMENTS.get(inner)) is None:
            return None
        found.append(same)
        pattern = "^" + pattern[end + 1 :]
    found.append(pattern)
    tokens = (token for each in found for token in _TOKEN.findall(each))
    return None if any(map(_NOT_REGULAR.fullmatch, tokens)) else found


def _end_of_group(pattern: str) -> int:
    depth = 0
    for token in _TOKEN.finditer(pattern):
        depth += token[0].startswith("(") - (token[0] == ")")
        if not depth:
            return token.start()
    return len(pattern)


def matches_only(pattern: str, names: Iterable[str]) -> bool:
    """Whether a pattern is known to match nothing but some of these names."""
    is_cheap = len(pattern) <= _CHEAP_PATTERN_CHARS and not re.search(r"[*+]|\\[pP]", pattern)
    if not (is_cheap and pattern.startswith("^") and pattern.endswith("$")):
        return False
    named = " | ".join(json.dumps(name, ensure_ascii=False) for name in names)
    grammar = f"start: OTHER\nOTHER: /{regex_to_lark(pattern, 'dw')}/ & ~({named})"
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.is_error()


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
