"""The share of a reply's tokens that went into reasoning."""

from collections.abc import Iterable

from octavo_core.frontend.input_processor import Prepared


def reasoning_tokens(pieces: Iterable[str], prepared: Prepared, generated: int) -> int:
    """Counts the tokens of the text, which unlike those of deltas do not depend on timing."""
    text = "".join(pieces)
    if not text or prepared.tokenizer is None:
        return 0
    return min(generated, len(prepared.tokenizer.encode(text, False)))
