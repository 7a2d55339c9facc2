"""Settles a model's reply format, from the flags, its response template and its chat template."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_

from octavo_core.chat.reply import known_formats as known
from octavo_core.chat.reply.derive import derive_format, derive_reasoning, reads_calls
from octavo_core.chat.reply.format import CallSyntax, ReasoningFormat, ReplyFormat, distinct
from octavo_core.chat.reply.pattern import MARKER, words
from octavo_core.chat.reply.probe import ANSWER, NAMES, THOUGHT, Prober
from octavo_core.chat.reply.response_template import UnsupportedTemplate, from_response_template
from octavo_core.settings.parsers import Parsers
from octavo_core.text.control_tokens import any_of
from octavo_core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@lru_cache(maxsize=16)  # so once for each model
def reply_format_of(
    tokenizer: Tokenizer, eos_ids: tuple[int, ...], parsers: Parsers
) -> ReplyFormat:
    """It has no calls if the model writes them in a way that cannot be read."""
    eos = any_of(filter(None, map(tokenizer.token_text, (*eos_ids, *tokenizer.eos_ids))))
    prober = Prober(tokenizer.template, eos)
    prompts = "".join(prober.prompts)

    def is_token(marker: str) -> bool:
        return tokenizer.token_id(marker) in tokenizer.added_ids

    shipped = _shipped(tokenizer, eos)
    reasoning = derive_reasoning(prober) or shipped.reasoning
    form = derive_format(prober, reasoning or _hinted_reasoning(prober, prompts, is_token))
    form = _with_family(_prefer(shipped, form, prober))
    if not form.calls and NAMES[1] not in prober.turn(calls=[(NAMES[1], {})]):
        form |= _hinted_calls(prompts, is_token)
    if named := known.TOOL_CALL_FORMATS.get(parsers.tool_call):
        form = _prefer(named, form, prober)
    if parsers.reasoning in known.REASONING_FORMATS:
        form |= ReplyFormat(reasoning=known.REASONING_FORMATS[parsers.reasoning])
    elif parsers.reasoning != "auto" and not form.reasoning:
        form = replace(form, reasoning=known.THINK)
    return _with_token_markers(form, tokenizer)


def _shipped(tokenizer: Tokenizer, eos: re.Pattern[str]) -> ReplyFormat:
    try:
        if tokenizer.response_template is not None:
            return from_response_template(tokenizer.response_template, eos)
    except UnsupportedTemplate as error:
        logger.warning("The response_template gives way to the chat template: %s.", error)
    return ReplyFormat()


def _prefer(stated: ReplyFormat, derived: ReplyFormat, prober: Prober) -> ReplyFormat:
    """What is stated comes first, unless the template shows the same calls, to the last space."""
    if stated.calls and not (
        derived.calls and reads_calls(replace(derived, calls=stated.calls), prober)
    ):
        return replace(derived | stated, calls=(stated | derived).calls)
    return derived | stated


def _with_family(form: ReplyFormat) -> ReplyFormat:
    def start(syntax: CallSyntax) -> str:
        return words(syntax.first)[0].text

    starts = set(map(start, form.calls))
    related = (each for each in known.FAMILIES if starts.intersection(map(start, each.calls)))
    return reduce(or_, related, form)


def _hinted_calls(prompts: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    def markers(form: ReplyFormat) -> list[str]:
        syntax = form.calls[0]
        pattern = syntax.first + (syntax.keyed.key if syntax.keyed else "")
        if syntax.objects and syntax.objects.listed:
            pattern += syntax.last
        return [word for word, _ in words(pattern) if word[0] == "<" or MARKER.fullmatch(word)]

    for is_there in (prompts.__contains__, is_token):
        for form in known.HINTED_CALLS:
            if all(map(is_there, markers(form))):
                return form
    # A model that is told of its tools by us is also told by us how to call them.
    return ReplyFormat() if NAMES[1] in prompts else known.HERMES


def _hinted_reasoning(
    prober: Prober, prompts: str, is_token: Callable[[str], bool]
) -> ReasoningFormat | None:
    """Its markers stand in the prompt or are tokens, or the template cuts it from earlier turns."""
    for form in known.HINTED_REASONING:
        markers = (*form.closings, *(form.answer or ()))
        if all(each in prompts for each in markers) or all(map(is_token, markers)):
            return form
        earlier = prober.history(form.openings[0] + THOUGHT + form.closings[0] + ANSWER)
        if not form.answer and ANSWER in earlier and THOUGHT not in earlier:
            return form
    return None


def _with_token_markers(form: ReplyFormat, tokenizer: Tokenizer) -> ReplyFormat:
    """A special token is never a quotation, so it is a marker wherever it stands."""
    reasoning = form.reasoning
    if not reasoning or not (
        reasoning.is_message or tokenizer.special_ids_in(reasoning.openings[0])
    ):
        return form
    closings = reasoning.closings[:1]
    return replace(
        form,
        reasoning=replace(reasoning, anywhere=True),
        separators=distinct([*form.separators, *closings]),
    )
