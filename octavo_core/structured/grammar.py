"""Structured output: the four kinds of constraint become one grammar in llguidance's format.

The edge builds the grammar and proves that it compiles; a worker then uses it to mask logits.
A grammar that is complete allows only EOS, so a constrained reply ends like any other.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from octavo_core.api import checks, limits
from octavo_core.api.private_cache import PrivateCache
from octavo_core.api.sampling_params import SamplingParams, grammar_field
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.replica import ModelSpec
from octavo_core.structured.json_schema import with_options
from octavo_core.structured.sandbox import brief_error, trial_compile
from octavo_core.structured.tokenizer_definition import grammar_definition
from octavo_core.text.tokenizer import Tokenizer, all_eos_ids

# llguidance compiles these, but one would take sampled tokens back and the other go unread.
_UNHONOURED_ATTRIBUTE = re.compile(
    r"^[ \t]*+[\w?!.-]++[ \t]*+\[(?:.*?,)??[ \t]*+(stop|temperature)[ \t]*+=", re.MULTILINE
)
_building = Lock()
_faults = PrivateCache[str | None](128)  # an application sends the same schemas again and again


def build_grammar(
    params: SamplingParams, model_spec: ModelSpec, tokenizer: Tokenizer, frame: str = ""
) -> str:
    """The grammar for `Sampling`, or "" if the request is free. It blocks while it compiles.

    A JSON schema in `params` must have come from `enforceable_schema`.
    `frame` is Lark that puts the request's own grammar, `@answer`, after the model's reasoning.
    """
    if (field := grammar_field(params)) is None:
        return ""
    for name in ("ignore_eos", "min_tokens"):
        if getattr(params, name):  # both would forbid the only token that can end a grammar
            raise InvalidRequest(name, f"cannot be combined with {field}")
    if not all_eos_ids(model_spec.eos_ids, tokenizer, model_spec.vocab_size):
        raise InvalidRequest(field, "this model has no EOS token to end a constrained reply with")
    parts = [{"name": "answer", **_answer(field, getattr(params, field))}]
    if frame:
        parts.insert(0, {"lark_grammar": frame})
    grammar = json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))
    most = min(limits.MAX_GRAMMAR_BYTES, limits.MAX_CALL_GRAMMAR_BYTES // (params.n or 1))
    if (size := len(grammar.encode())) > most:
        raise InvalidRequest(field, f"takes {size} bytes; with this n the limit is {most}")
    try:
        tokens = grammar_tokenizer(tokenizer, model_spec.vocab_size, model_spec.eos_ids)
    except ValueError:
        reason = "needs a byte-level or a sentencepiece tokenizer, and this model has another kind"
        raise InvalidRequest(field, reason) from None
    if fault := _faults.get(grammar, partial(_fault, grammar, tokens), tokens):
        raise InvalidRequest(field, fault)
    return grammar


def _answer(field: str, value: Any) -> dict[str, Any]:
    if field == "json_schema":
        return {"json_schema": with_options(value)}
    if field == "choice":
        return {"lark_grammar": _one_of(value)}
    source = checks.text(field, value, limits.MAX_GRAMMAR_CHARS)
    return {"lark_grammar": _full_match(source) if field == "regex" else _checked_lark(source)}


def _checked_lark(source: str) -> str:
    if found := _UNHONOURED_ATTRIBUTE.search(source):
        advice = {"stop": "use suffix=", "temperature": "set the request's own"}[found[1]]
        raise InvalidRequest("lark_grammar", f"a rule's {found[1]}= is not supported; {advice}")
    return source


def _full_match(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it without a word
        raise InvalidRequest("regex", "ends in a backslash that escapes nothing")
    # ASCII \d and \w, as in JSON Schema: nobody who writes \d wants the digits of every script.
    return f"start: /{regex_to_lark(regex, 'dw')}/"


def _one_of(given: object) -> str:
    items = checks.sequence("choice", given, limits.MAX_GRAMMAR_OPTIONS)
    if not items:
        raise InvalidRequest("choice", "must hold at least one option")
    options = checks.JsonCopier(limits.MAX_GRAMMAR_CHARS).copy("choice", items)
    for option in options:
        checks.text("choice", option, limits.MAX_GRAMMAR_CHARS)
    return "start: OPTION\nOPTION: " + " | ".join(map(quoted, options))


def lark_literal(text: str, tokenizer: Tokenizer) -> str:
    """The Lark expression for a marker, which may be a token that no string can match."""
    token_id = tokenizer.token_id(text)
    # llguidance counts an added token in angle brackets as special, whatever the tokenizer says.
    bracketed = token_id in tokenizer.added_ids and text.startswith("<") and text.endswith(">")
    return f"<[{token_id}]>" if bracketed or token_id in tokenizer.special_ids else quoted(text)


def quoted(text: str) -> str:
    """As a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def warm_up_grammars(tokenizer: Tokenizer, model_spec: ModelSpec) -> None:
    """Do now what a model's first grammar would, which keeps the GIL for a long time."""
    if all_eos_ids(model_spec.eos_ids, tokenizer, model_spec.vocab_size):
        with suppress(Exception):  # a request with a grammar will meet it again, and report it
            grammar_tokenizer(tokenizer, model_spec.vocab_size, model_spec.eos_ids)


def grammar_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, eos_ids: tuple[int, ...]
) -> LLTokenizer:
    """The tokenizer as llguidance needs it: as wide as the model's logits, with every EOS id."""
    with _building:  # a burst of requests builds it once
        return _grammar_tokenizer(
            tokenizer, vocab_size, all_eos_ids(eos_ids, tokenizer, vocab_size)
        )


@lru_cache(maxsize=4)
def _grammar_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, eos_ids: tuple[int, ...]
) -> LLTokenizer:
    definition = grammar_definition(tokenizer, vocab_size)
    return LLTokenizer(definition, n_vocab=vocab_size, eos_token=list(eos_ids))


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the grammar's start, whose errors do not quote what it has read."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _fault(grammar: str, tokenizer: LLTokenizer) -> str | None:
    """Why a worker could not use this grammar, if it could not."""
    if fault := trial_compile(grammar):
        return fault
    # Now that it is known to be cheap, take the worker's first step, with the real tokens.
    matcher = new_matcher(tokenizer, grammar)
    matcher.compute_bitmask()
    return brief_error(matcher.get_error()) if matcher.is_error() else None
