"""Arguments of vLLM's `SamplingParams` that are no fields of ours, and what becomes of each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from octavo_core.errors import InvalidRequest
from octavo_core.settings.vllm.rules import Harmless, Lacking, Options, Rule, Unsupported
from octavo_core.settings.vllm.rules import apply as apply_rule

logger = logging.getLogger(__name__)


@dataclass
class StructuredOutputsParams:
    """vLLM's way to give `SamplingParams` a constraint. Set one of the first five fields."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


def convert(given: Options, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Our arguments for vLLM's. One that has no rule is passed on."""
    converted = {name: value for name, value in given.items() if name not in rules}
    for name, value in given.items():
        if name not in rules or value is None:
            continue
        try:
            outcome = apply_rule(rules[name], value, given)
        except Unsupported as reason:
            raise InvalidRequest(name, str(reason)) from None
        if isinstance(outcome, Harmless):
            if not isinstance(rules[name], Lacking):
                _log_once(name, outcome.reason)
        elif twice := [each for each in outcome if converted.get(each) is not None]:
            raise InvalidRequest(name, f"cannot be combined with {twice[0]}")
        else:
            converted |= outcome
    return converted


@cache  # a script may build parameters for each of a million prompts
def _log_once(name: str, reason: str) -> None:
    logger.warning("%s has no effect: %s.", name, reason)


_SPACING = Lacking("a choice of the whitespace in JSON")


def _whitespace_pattern(value: Any, _: Options) -> Options:
    """An empty pattern is a choice too."""
    raise Unsupported(_SPACING.feature)


_CONSTRAINT_RULES: dict[str, Rule] = {
    "json": lambda value, _: {"json_schema": value},
    "grammar": lambda value, _: {"lark_grammar": value},
    "json_object": lambda value, _: {"json_schema": {"type": "object"}} if value else {},
    "disable_any_whitespace": _SPACING,
    "whitespace_pattern": _whitespace_pattern,
    "disable_additional_properties": Lacking(
        "a switch that closes every object", "set additionalProperties in the schema"
    ),
    "structural_tag": Lacking("structural tags"),
}


def _constraint(value: Any, _: Options) -> Options:
    try:
        given = StructuredOutputsParams(**value) if isinstance(value, Mapping) else value
    except TypeError as error:
        raise InvalidRequest("structured_outputs", str(error)) from None
    if not isinstance(given, StructuredOutputsParams):
        raise InvalidRequest("structured_outputs", "must be a StructuredOutputsParams or a dict")
    fields = convert(vars(given), _CONSTRAINT_RULES)
    return {name: each for name, each in fields.items() if each is not None}


def _best_of(value: Any, given: Options) -> Options | Lacking:
    return {} if value == (given.get("n") or 1) else Lacking("the best of more choices than n")


SAMPLING_RULES: dict[str, Rule] = {
    "best_of": _best_of,
    "detokenize": Harmless("results always have their text"),
    "extra_args": Lacking("plug-in code"),
    "flat_logprobs": Harmless("logprobs are always a list of dicts"),
    "guided_decoding": _constraint,
    "logits_processors": Lacking("custom logits processors"),
    "output_kind": Harmless("the method that is called decides whether a result is streamed"),
    "repetition_detection": Lacking("a stop on repetition"),
    "skip_clone": Harmless("it only tunes vLLM's insides"),
    "skip_reading_prefix_cache": Lacking("a way past the prefix cache", "give a new cache_salt"),
    "spaces_between_special_tokens": Harmless("no spaces are added around special tokens"),
    "structured_outputs": _constraint,
    "thinking_token_budget": Lacking("a limit on reasoning alone"),
    "truncate_prompt_tokens": Lacking(
        "truncation as a sampling setting", "put it in tokenization_kwargs of generate or chat"
    ),
    "use_beam_search": Lacking("beam search"),
}
