"""Whether a reply begins with reasoning, and the grammar that leaves the reasoning free."""

from typing import Literal

from octavo_core.chat.reply.format import ReasoningFormat, ReplyFormat
from octavo_core.chat.reply.lark import ANYTHING, BLANKS, Rules, either
from octavo_core.protocol.request import Ints
from octavo_core.structured.grammar import quoted
from octavo_core.text.tokenizer import Tokenizer

# "open": the prompt has opened the reasoning. "may": the model may open it as its first words.
ReasoningMode = Literal["never", "may", "open"]

_TAIL_CHARS = 256  # enough for a marker and the blank lines after it


def reasoning_mode(form: ReasoningFormat | None, prompt: str, begun: str = "") -> ReasoningMode:
    """`begun` is the text of a message that the model continues.

    No other text is searched for markers: a user's message may quote them.
    """
    if form is None:
        return "never"
    openings = tuple(each.strip() for each in form.openings)
    closings = tuple(each.strip() for each in form.closings)
    end = prompt[-_TAIL_CHARS:].rstrip()
    if end.endswith(openings):
        return "open"
    if begun.strip():
        is_open = max(map(begun.rfind, openings)) > max(map(begun.rfind, closings))
        begins = form.anywhere or begun.lstrip().startswith(openings)
        return "open" if is_open and begins else "never"
    # A template turns reasoning off by writing an empty pair of markers.
    return "never" if end.endswith(closings) and not form.is_message else "may"


def frame(form: ReplyFormat, mode: ReasoningMode, tokenizer: Tokenizer) -> str:
    """The Lark source of all that surrounds `@answer`, or "" if nothing does."""
    rules = Rules(tokenizer)
    before, after = [], []
    if form.reasoning and mode != "never":
        opening, closing = form.reasoning.openings[0].rstrip(), form.reasoning.closings[0]
        thought = f"{_thought(rules, closing)} {BLANKS}?"
        if mode == "may":  # some models decline to reason by writing the closing alone
            declined = f"{rules.pattern(closing.strip())} {BLANKS}?"
            thought = f"({rules.pattern(opening)} {thought} | {declined})?"
        before.append(thought)
    if form.openings:
        before.append(f"{either(rules.pattern(each, keep='end') for each in form.openings)}?")
    if form.endings:
        after.append(f"{either(rules.pattern(each.strip()) for each in form.endings)}?")
    return rules.source(" ".join([*before, "@answer", *after])) if before or after else ""


def frame_after(prompt: Ints, form: ReasoningFormat, tokenizer: Tokenizer) -> str:
    """For a prompt that is no chat: the model reasons only if the prompt has opened that."""
    mode = reasoning_mode(form, "".join(map(tokenizer.token_text, prompt[-_TAIL_CHARS:].tolist())))
    return frame(ReplyFormat(reasoning=form), mode, tokenizer) if mode == "open" else ""


def _thought(rules: Rules, closing: str) -> str:
    lead = rules.lead(closing)
    if lead.is_token:
        # The token spelled as text would end the reasoning for the parser, but not for the grammar.
        return rules.pattern(closing.strip(), after=f"{rules.text([lead.text])}?")
    closed = rules.rule(f"{ANYTHING} {quoted(lead.text)}", "[lazy]")
    return f"{closed} {rules.pattern(lead.rest.rstrip())}"
