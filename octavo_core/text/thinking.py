"""Whether a reply begins with reasoning between think tags."""

from collections.abc import Sequence
from typing import Literal

from octavo_core.protocol.request import Ints
from octavo_core.text.tokenizer import Tokenizer

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# "open": the prompt has opened the tag. "may": the model may open it as its first words.
ReasoningMode = Literal["never", "may", "open"]

_TAIL_TOKENS = 16  # enough for a tag spelled a byte at a time, and the blank lines after it


def reasoning_mode_after(
    prompt: Sequence[int] | Ints, tokenizer: Tokenizer, chat: bool
) -> ReasoningMode:
    tail = "".join(map(tokenizer.token_text, prompt[-_TAIL_TOKENS:])).rstrip()
    if tail.endswith(THINK_OPEN):
        return "open"
    # A template turns reasoning off by writing an empty pair of tags.
    if chat and tokenizer.template.reasons and not tail.endswith(THINK_CLOSE):
        return "may"
    return "never"
