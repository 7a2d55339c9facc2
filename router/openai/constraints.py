"""The many aliases of structured output, each of which is one field of `SamplingParams`."""

import re
from typing import Any, NamedTuple

from llguidance.gbnf_to_lark import gbnf_to_lark

from octavo_core.api import checks
from octavo_core.errors import InvalidRequest
from octavo_core.structured.json_schema import ANY_OBJECT
from router.openai.requests import GenerationRequest, ResponseFormat

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_MAX_GBNF_CHARS = 65_536  # the converter is pure Python, and has no time limit of its own


class Constraint(NamedTuple):
    field: str  # as the client named it
    kind: str  # the field of `SamplingParams`
    value: Any


def constraint_of(request: GenerationRequest) -> Constraint | None:
    outputs = request.structured_outputs
    any_object = ANY_OBJECT if outputs.json_object else None
    aliases = (
        Constraint("response_format", "json_schema", _schema_of(request.response_format)),
        Constraint("structured_outputs.json", "json_schema", outputs.json_schema),
        Constraint("structured_outputs.json_object", "json_schema", any_object),
        Constraint("structured_outputs.regex", "regex", outputs.regex),
        Constraint("structured_outputs.choice", "choice", outputs.choice),
        Constraint("structured_outputs.grammar", "lark_grammar", outputs.grammar),
        Constraint("guided_json", "json_schema", request.guided_json),
        Constraint("guided_regex", "regex", request.guided_regex),
        Constraint("guided_choice", "choice", request.guided_choice),
        Constraint("guided_grammar", "lark_grammar", request.guided_grammar),
    )
    match [each for each in aliases if each.value is not None]:
        case [first, second, *_]:
            raise InvalidRequest(second.field, f"cannot be combined with {first.field}")
        case [only] if only.kind == "lark_grammar" and _GBNF_ROOT.search(only.value):
            return only._replace(value=_lark_of_gbnf(only))
        case [only]:
            return only
    return None


def _schema_of(wanted: ResponseFormat | None) -> dict[str, Any] | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        reason = 'must be given when the type is "json_schema", and only then'
        raise InvalidRequest("response_format.json_schema", reason)
    if wanted.json_schema:
        return wanted.json_schema.json_schema
    return ANY_OBJECT if wanted.type == "json_object" else None


def _lark_of_gbnf(given: Constraint) -> str:
    source = checks.text(given.field, given.value, _MAX_GBNF_CHARS)
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # it raises plain Exception, among others
        raise InvalidRequest(given.field, f"is not valid GBNF: {str(error)[:200]}") from None
