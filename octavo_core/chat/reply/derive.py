"""Works out a reply format from what a chat template makes of probes. Its source is never read."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from octavo_core.api.events import Content, Reasoning, ToolCall
from octavo_core.chat.reply.derive_calls import derive_calls
from octavo_core.chat.reply.format import ReasoningFormat, ReplyFormat, distinct
from octavo_core.chat.reply.parser import MessageParser
from octavo_core.chat.reply.pattern import MARKER, common_prefix, words
from octavo_core.chat.reply.probe import (
    ANSWER,
    NAMES,
    THOUGHT,
    Call,
    Prober,
)
from octavo_core.chat.reply.schema import Schema, json_type

_THINK_TAG_AT_END = re.compile(r"</?([^<>\s/]*(?:think|thought|reason)[^<>\s/]*)>\s*\Z", re.I)
_CALL: Sequence[Call] = [(NAMES[0], {"x": "y"})]
# Every value here is one that a wrong description would change.
_CHECK: Sequence[Call] = [
    (NAMES[0], {"text": 'a "b" <c> & d\\e\nf é', "digits": "007", "count": 7, "ok": True}),
    (NAMES[1], {"more": {"list": [1.5, 2], "word": "it's"}, "word": "null"}),
]


def derive_reasoning(prober: Prober) -> ReasoningFormat | None:
    """From rendered reasoning or else, from a think tag that comes just before the answer."""
    with_answer, with_call = prober.reply(THOUGHT, ANSWER), prober.reply(THOUGHT, calls=_CALL)
    if not (shown := [each for each in (with_answer, with_call) if THOUGHT in each]):
        tags = filter(
            None, map(_THINK_TAG_AT_END.search, [*prober.prompts, with_answer.split(ANSWER)[0]])
        )
        return next((ReasoningFormat((f"<{tag[1]}>",), (f"</{tag[1]}>",)) for tag in tags), None)
    before_answer = with_answer.partition(THOUGHT)[2].partition(ANSWER)[0]
    before_call = with_call.partition(THOUGHT)[2]
    own = before_answer.removesuffix(prober.reply(answer=ANSWER).partition(ANSWER)[0])
    closing = own if own.strip() else before_answer
    if closing and NAMES[0] in before_call:
        closing = common_prefix(closing, before_call)
    elif not closing and (marker := MARKER.search(before_call)):
        closing = before_call[: marker.end()]
    if not MARKER.search(closing):
        return None
    opening = shown[0].partition(THOUGHT)[0]
    turn = prober.turn(THOUGHT, ANSWER) if THOUGHT in with_answer else ""
    turn = turn or prober.turn(THOUGHT, calls=_CALL)
    if opening.strip():
        is_message = prober.prompt_in(turn).rstrip().endswith(closing.strip())
        return ReasoningFormat((opening,), (closing,), is_message=is_message)
    opening = _opening_in_prompt(prober, turn, closing)
    return ReasoningFormat((opening,), (closing,)) if opening else None


def _opening_in_prompt(prober: Prober, turn: str, closing: str) -> str:
    """The end of the prompt, from its last marker or, if that also closes, from the one before."""
    prompt = prober.prompt_tail
    if prompt.rstrip().endswith(closing.strip()):  # the prompt holds empty reasoning
        prompt = turn.partition(THOUGHT)[0]
    starts = [found.start() for found in MARKER.finditer(prompt)]
    if len(starts) > 1 and prompt[starts[-1] :].strip() in closing:
        starts.pop()
    return prompt[starts[-1] :] if starts else ""


def derive_format(prober: Prober, reasoning: ReasoningFormat | None) -> ReplyFormat:
    """It has calls only if a further probe, of awkward values, is parsed back."""

    def body(answer: str = "", calls: Sequence[Call] = (), thought: str = "") -> str:
        return _after_reasoning(prober.reply(thought, answer, calls), reasoning)

    calls = derive_calls(body, reasoning)
    answers = [each for each in (body(ANSWER), body(ANSWER, _CALL)) if ANSWER in each]
    openings = [each.partition(ANSWER)[0] for each in answers]
    # Plain words before an answer are a header only where a call begins with plain words too.
    has_headers = any(not each.opener for each in calls)
    openings = [each for each in openings if has_headers or MARKER.search(each)]
    # Some templates count the text beside a call as reasoning.
    openings = [each for each in openings if not reasoning or each not in reasoning.openings]
    ending = body(ANSWER).partition(ANSWER)[2]
    form = ReplyFormat(
        reasoning=reasoning,
        calls=calls,
        openings=distinct(each for each in openings if NAMES[0] not in each),
        endings=distinct([ending] if MARKER.search(ending) else []),
    )
    return form if calls and reads_calls(form, prober) else replace(form, calls=())


def reads_calls(form: ReplyFormat, prober: Prober) -> bool:
    """Whether a format reads the calls that the template renders."""
    runs = [[call] for call in _CHECK] + [[(NAMES[0], {})]]
    if NAMES[1] in prober.reply(calls=_CHECK):
        runs.append(list(_CHECK))
    return all(_read_back(form, prober.reply(calls=run)) == run for run in runs)


def _read_back(form: ReplyFormat, reply: str) -> list[Call] | None:
    tools = {name: Schema(_schema_of(arguments)) for name, arguments in _CHECK}
    events = MessageParser(form, tools).feed(_after_reasoning(reply, form.reasoning), last=True)
    if any(isinstance(each, Content | Reasoning) and each.text.strip() for each in events):
        return None
    try:
        calls = (each for each in events if isinstance(each, ToolCall))
        return [(each.name, json.loads(each.arguments)) for each in calls]
    except ValueError:
        return None


def _schema_of(value: object) -> dict[str, object]:
    if isinstance(value, dict):
        properties = {key: _schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": properties}
    return {"type": json_type(value)}


def _after_reasoning(reply: str, form: ReasoningFormat | None) -> str:
    """Without the probe's reasoning, or the empty markers that stand for none."""
    if form is None:
        return reply
    opening, closing = (
        "".join(rf"\s*{re.escape(word.text)}" for word in words(each[0]))
        for each in (form.openings, form.closings)
    )
    return re.sub(rf"\A(?:{opening})?(?:\s*{THOUGHT})?{closing}", "", reply)
