"""A caller's JSON schema, made ready for llguidance.

A reply that ends normally must validate. So a keyword that cannot be enforced is refused by its
path, or, if the caller has not asked for strictness, left out and listed.
"""

import json
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from octavo_core.api import checks
from octavo_core.api.limits import MAX_GRAMMAR_CHARS
from octavo_core.errors import InvalidRequest
from octavo_core.structured.sandbox import trial_compile
from octavo_core.structured.schema_refs import Path
from octavo_core.structured.schema_rewriter import Rewritten, Schema, TooComplex, rewrite

ANY_OBJECT = {"type": "object"}

_OPTIONS = {
    # Between two parts: a space, or a line break and an indent. With no bound, a model that is
    # unsure writes blanks until it runs out of tokens.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    # With a second way to spell a character, a known key could come again as an unknown one,
    # and with any value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_PATH_CHARS = 160
_MAX_TRIALS = 24  # after which the keywords that are still in doubt count as refused

_Without = Callable[[Collection[Path]], Rewritten]  # rewrites a schema without some keywords


class EnforceableSchema(NamedTuple):
    schema: dict[str, Any]
    dropped: tuple[str, ...]  # the field, then the path of a keyword in its schema


def with_options(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"x-guidance": _OPTIONS}


def enforceable_schema(
    field: str,
    given: object,
    *,
    strict: bool = True,
    must_be_valid: bool = False,
    has_failed: bool = False,
) -> EnforceableSchema:
    """It blocks while doubtful keywords are tried, once for each schema.

    Tools often come from third parties, so even a keyword that JSON Schema does not allow is only
    left out, unless the schema is `strict` or `must_be_valid`. With `has_failed`, a grammar that
    holds this schema did not compile, so contradictions and odd bounds are looked for too.
    """
    without = partial(rewrite, _parsed(field, given), has_failed=has_failed)
    result = _checked(field, without, strict, strict or must_be_valid)
    faults = _faults(without, result) if result.doubtful else {}
    if faults:
        if strict:
            raise _refusal(field, *next(iter(faults.items())))
        result = without(faults)
    paths = [*result.invalid, *result.unenforceable, *result.unknown_formats, *faults]
    dropped = dict.fromkeys(f"{field}.{_spelled(path)}" for path in paths)
    return EnforceableSchema(result.schema, tuple(dropped))


def _parsed(field: str, given: object) -> Schema:
    if isinstance(given, str):
        given = checks.parse_json(field, checks.text(field, given, MAX_GRAMMAR_CHARS))
    schema = checks.JsonCopier(MAX_GRAMMAR_CHARS).object(field, {} if given is True else given)
    if "x-guidance" in schema:  # it could lift the bound on whitespace, or excuse keywords
        raise InvalidRequest(field, "x-guidance options are not supported")
    return schema


def _checked(field: str, without: _Without, strict: bool, must_be_valid: bool) -> Rewritten:
    try:
        result = without(())
    except TooComplex:
        raise InvalidRequest(field, "is too complex: its references multiply it") from None
    if must_be_valid and result.invalid:
        path = result.invalid[0]
        is_reference = path[-1] == "$ref"
        reason = "leads to no part of this schema" if is_reference else "is not valid JSON Schema"
        raise _refusal(field, path, reason)
    if strict and result.unenforceable:
        raise _refusal(field, *next(iter(result.unenforceable.items())))
    return result


def _faults(without: _Without, whole: Rewritten) -> dict[Path, str]:
    """The doubtful keywords that llguidance refuses, with its reasons, found by halving."""

    def fault_of(rewritten: Rewritten) -> str | None:
        grammar = {"grammars": [{"json_schema": with_options(rewritten.schema)}]}
        fault = trial_compile(json.dumps(grammar))
        return fault and f"cannot be enforced: {fault}"

    if (fault := fault_of(whole)) is None:
        return {}
    faults = dict.fromkeys(whole.doubtful, fault)
    if fault_of(without(faults)):
        return {}  # the cause is another, and the trial of the whole grammar will name it
    groups = deque(_halves(list(faults)))
    for _ in range(_MAX_TRIALS):
        if not groups or "too complex" in fault:  # slow trials are not repeated
            break
        group = groups.popleft()
        if found := fault_of(without(faults.keys() - group)):
            faults |= dict.fromkeys(group, fault := found)
            groups.extendleft(reversed(_halves(group)))
        else:
            for path in group:
                del faults[path]
    return faults


def _halves(paths: list[Path]) -> list[list[Path]]:
    return [paths[: len(paths) // 2], paths[len(paths) // 2 :]] if len(paths) > 1 else []


def _refusal(field: str, path: Path, reason: str) -> InvalidRequest:
    return InvalidRequest(field, f"{_spelled(path)} {reason}"[:300])


def _spelled(path: Path) -> str:
    text = ".".join(map(str, path))
    return text if len(text) <= _PATH_CHARS else f"...{text[-_PATH_CHARS:]}"
